"""What isolation costs with gpud, beside Ray and beside the bare operating system.

It starts a daemon of its own, and needs only gpud and torch. docs/performance.md has the method,
and each row's function says what it times. The exit status is 1 if a row failed to run. A missed
target is only reported, and a row that lacks memory or a GPU is left out with the reason.
"""

import argparse
import importlib
import json
import sys
import traceback
from pathlib import Path

#: Each row's module and function. Those of a GPU come last, since one initialises CUDA here.
ROWS = {
    "connect": "starts.connect",
    "first": "starts.first_learner",
    "memory": "starts.idle_memory",
    "learner": "starts.new_learner",
    "call": "calls.empty_call",
    "following": "following.kept_values",
    "training": "calls.training",
    "typed": "typed.training",
    "share": "transfers.share",
    "argument": "transfers.plain_tensor",
    "destroy": "transfers.destroy",
    "report": "reports.memory_report",
    "checkpoint": "checkpoints.checkpoint",
    "kernel": "in_kernel.kernel",
    "learners": "growth.learners",
    "handles": "growth.handles",
    "shared": "growth.shared_bytes",
    "gpu-start": "on_gpu.first_step",
    "gpu-park": "on_gpu.park",
    "gpu-training": "on_gpu.training",
}
GROUPS = {
    "growth": ["learners", "handles", "shared"],
    "gpu": [name for name in ROWS if name.startswith("gpu-")],
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, names = parser.add_argument, [*ROWS, *GROUPS]
    add("--only", action="append", choices=names, metavar="ROW", help=f"of: {', '.join(names)}")
    add("--quick", action="store_true", help="small sizes and few runs, so no target is judged")
    add("--no-ray", action="store_true", help="leave Ray out")
    add("--gpu", default="cuda", choices=["cuda", "cpu"], help="cpu tries the GPU rows without one")
    add("--markdown", action="store_true", help="print the tables as Markdown")
    add("--json", type=Path, metavar="FILE", help="also write every sample there")
    add("--show", type=Path, metavar="FILE", help="print what --json wrote, and measure nothing")
    arguments = parser.parse_args()
    if arguments.json and (arguments.json.is_dir() or not arguments.json.parent.is_dir()):
        parser.error(f"--json: cannot write {arguments.json}; name a file in an existing folder")
    if arguments.show and not arguments.show.is_file():
        parser.error(f"--show: there is no file {arguments.show}; write one with --json")
    return arguments


def main() -> int:
    # Not at the top: each child of a multiprocessing fork server imports this file again.
    import sandbox
    import tables

    arguments = parse_arguments()
    if arguments.show:
        print(tables.render(json.loads(arguments.show.read_text()), arguments.markdown))
        return 0
    no_ray = "--no-ray was given" if arguments.no_ray else sandbox.prepare_for_ray()

    from figures import Skipped
    from rig import Rig

    wanted = {row for name in arguments.only or ROWS for row in GROUPS.get(name, [name])}
    lines, notes, failed = [], [f"Ray is left out: {no_ray}."] * bool(no_ray), []
    with sandbox.private_daemon() as folder, Rig(folder, arguments, not no_ray) as rig:
        # As in a user's script, where gpud searches what `__main__` has imported for patches.
        globals()["torch"] = importlib.import_module("torch")
        for name in (name for name in ROWS if name in wanted):
            print(f"measuring {name}", file=sys.stderr)
            module, _, function = ROWS[name].partition(".")
            try:
                for line in getattr(importlib.import_module(module), function)(rig):
                    lines.append({"row": name, **line.summary(judge=not arguments.quick)})
            except Skipped as reason:
                notes.append(f"Row {name} is left out: {reason}.")
            except Exception as error:
                traceback.print_exc()
                notes.append(f"Row {name} failed: {error!r}")
                failed.append(name)
        report = {"machine": rig.describe(), "lines": lines, "notes": notes, "failed": failed}
    if arguments.json:
        arguments.json.write_text(json.dumps(report, indent=1) + "\n")
    print(tables.render(report, arguments.markdown))
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
