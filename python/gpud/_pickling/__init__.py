"""Turns values into bytes and back: data, functions, classes and exceptions."""
