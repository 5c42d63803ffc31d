"""Estimates the memory that a batch needs, and finds the largest batch that fits.

`api`, `command`, `curve`, `plan`, `questions`, `search` and `workers` run in the caller's process
and never import torch. The rest runs only in disposable workers, entered through `tasks`.
"""
