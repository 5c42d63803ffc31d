"""Turns values into bytes and back: data, functions, classes and exceptions.

Calls and snapshots take objects apart in the same ways. A call does so in one recursive pass of
pickle, since it cannot afford a snapshot's graph.
"""
