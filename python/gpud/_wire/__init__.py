"""Defines the messages between clients, workers and the daemon, and sends them over sockets."""
