"""Provides the basics: descriptors, host memory, the GPU grant, errors and receipts."""
