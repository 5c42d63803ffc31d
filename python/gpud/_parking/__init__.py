"""Lets a worker of the first release be parked after gpud has been upgraded under it.

That release imports these names only when it needs them, and so finds the new files. Later workers
keep their own code (`_worker/own_code.py`), and need nothing like this.

It also imports `_training.run_job` and `_memory.questions.run_job`, so those must keep their places
and arguments.
"""
