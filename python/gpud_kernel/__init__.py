"""The Jupyter kernel "Python (gpud)", which runs a notebook in a worker that can be replaced."""
