"""Keeps a worker in step with its caller's globals, imports, settings and random states."""
