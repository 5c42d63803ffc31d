"""Keeps an object and its copy in the other process alike, for as long as both exist.

A link is a number that both sides have for one object. Each side notes the object's state, and
sends what has changed: the client ahead of a call, and the worker after it. An object that has a
link is sent again as its number, so the other side finds the copy that it has.
"""
