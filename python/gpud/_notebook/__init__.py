"""Adds gpud's magics to a notebook's kernel."""
