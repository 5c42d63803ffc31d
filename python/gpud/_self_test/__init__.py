"""The checks of destroy, park and limits that `gpud doctor --report` runs on a GPU."""
