"""Holds only `sitecustomize`, since this folder is on the PYTHONPATH of a learner's children."""
