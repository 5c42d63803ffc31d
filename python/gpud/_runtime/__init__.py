"""Supports calls inside a worker: callers, their changes, output, interrupts and cells."""
