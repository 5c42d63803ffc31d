"""Implements the public API, in the user's process: sessions, learners, handles and sweeps."""
