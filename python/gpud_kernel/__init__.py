"""The front of the gpud kernel: the small process that Jupyter talks to, which outlives workers.

It is beside `gpud` and not in it, since importing that would add a third to its memory.
"""
