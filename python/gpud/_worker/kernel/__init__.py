"""Runs the gpud kernel's side in a worker: a stock ipykernel, which can be parked between cells."""
