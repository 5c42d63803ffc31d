"""Finds what holds a worker's memory, and warns when that memory grows from call to call.

Every worker imports `watch`, which imports the code that walks the heap only when it is needed.
"""
