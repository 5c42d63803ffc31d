"""This release. A test keeps both figures equal to the binary's."""

__version__ = "0.1.0"
PROTOCOL = 1
