"""Gives the package's version and protocol number. A test keeps both equal to the binary's."""

__version__ = "0.1.0"
PROTOCOL = 1
