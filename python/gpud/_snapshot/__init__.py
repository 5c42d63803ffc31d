"""Saves a learner to a snapshot when it is parked, and restores it in a new worker.

Snapshots outlive a release, and their pickles name gpud's functions. Such a function must keep its
arguments, or `header.FORMAT` must change. If it moves, add it to `_pickling/old_names.py`.
"""
