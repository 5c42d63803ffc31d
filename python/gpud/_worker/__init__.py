"""Starts fork servers and workers, and runs a worker's main loop."""
