"""The side that runs in the process of the user."""
