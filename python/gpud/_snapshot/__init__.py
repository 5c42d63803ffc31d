"""Saves a learner to a snapshot when it is parked, and restores it in a new worker.

Snapshots outlive a release, and their pickles name gpud's functions. Such a function must keep its
arguments, or `header.FORMAT` must change. If it moves, add it to `_pickling/old_names.py`.

- `snapshot`, `saver` and `restoring` take a snapshot and restore one. Start there.
- `ways` lists the ways to save an object. `graph`, `plain` and `pickler` choose and use them.
- `outline`, `modules`, `changes`, `paths` and `baseline` find what has changed in modules.
- `regions`, `mappings`, `storages` and `archive` save bytes once, and keep mapped files mapped.
- `header`, `checksums` and `reopening` let a snapshot stand alone in a file.
- `live` and `checkpoints` save a learner that goes on.
- `trial`, `trial_worker` and `fidelity` check that a snapshot loads.
"""
