"""The same faults on gpud, Ray, loky and pebble. peer_cases.py describes them.

Each cell of the table has a client process of its own and a time limit. Whatever it leaks is ended.
"""

import argparse
import contextlib
import ctypes
import importlib.metadata
import importlib.util
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import procs
import sandbox
import tables
from peer_cases import CASES
from peer_drivers import PEERS

_PR_SET_CHILD_SUBREAPER = 36
#: For one case on one peer. Each wait inside a case has a shorter limit of its own.
_LIMIT_SECONDS = 300


def _sweep() -> None:
    """Ends, by pid, all that a case has left. As a subreaper, we are the parent of its orphans."""
    patience = time.monotonic() + 2
    with contextlib.suppress(ChildProcessError):
        while True:
            for pid in procs.descendants(os.getpid()):
                with contextlib.suppress(OSError):
                    # A tracker removes its pool's semaphores once the others have gone.
                    if "resource_tracker" not in procs.command(pid) or time.monotonic() > patience:
                        os.kill(pid, signal.SIGKILL)
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
            time.sleep(0.002)


@contextlib.contextmanager
def _small_cgroup() -> Iterator[str]:
    """A memory cgroup of 100 MiB below our own, or "" where none can be made."""
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    own = {controllers: path for _, controllers, path in lines}
    root, limit = ("memory", "memory.limit_in_bytes") if "memory" in own else ("", "memory.max")
    group = Path("/sys/fs/cgroup", root, own.get(root, "").lstrip("/"), f"gpud-peers-{os.getpid()}")
    with contextlib.ExitStack() as stack:
        try:
            group.mkdir()
            stack.callback(group.rmdir)
            (group / limit).write_text(str(100 * procs.MIB))
            found = str(group)
        except OSError:
            found = ""
        yield found


def _run(case: str, peer: str, verbose: bool) -> str:
    """In a client and a session of its own, so that its signals and its wreckage stay there."""
    command = [sys.executable, str(Path(__file__).with_name("peer_cases.py")), case, peer]
    output = None if verbose else subprocess.DEVNULL
    with sandbox.private_daemon() as folder:
        client = subprocess.Popen(
            [*command, folder], stdout=output, stderr=output, start_new_session=True
        )
        try:
            deadline = time.monotonic() + _LIMIT_SECONDS
            # Orphans are reaped at once, as init would: a zombie would seem alive to its children.
            while (pid := os.waitpid(-1, os.WNOHANG)[0]) != client.pid:
                if time.monotonic() > deadline:
                    return f"**no outcome in {_LIMIT_SECONDS} s**"
                time.sleep(0 if pid else 0.01)
            client.returncode = 0
            outcome = folder / "outcome"
            return outcome.read_text() if outcome.exists() else "**the client died**"
        finally:
            client.kill()
            client.wait()
            sandbox.stop_daemon(folder / "s")
            _sweep()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", choices=CASES, help="only this case")
    parser.add_argument("--peer", action="append", choices=PEERS, help="only this peer")
    parser.add_argument("--verbose", action="store_true", help="show what the peers print")
    parser.add_argument("--json", type=argparse.FileType("w"), metavar="FILE")
    arguments = parser.parse_args()

    names, notes = [], []
    for name in arguments.peer or PEERS:
        missing = None if importlib.util.find_spec(name) else "it is not installed"
        if reason := sandbox.prepare_for_ray() if name == "ray" else missing:
            notes.append(f"{name} is left out: {reason}.")
        else:
            names.append(name)
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # No case needs torch.
    os.environ["GPUD_PRELOAD"] = ""
    results: dict[str, dict[str, str]] = {}
    with _small_cgroup() as os.environ["SMALL_CGROUP"]:
        if not os.environ["SMALL_CGROUP"]:
            notes.append("The kernel's OOM killer is left out: no memory cgroup can be made.")
        for case in arguments.case or CASES:
            for name in names:
                outcome = _run(case, name, arguments.verbose)
                results.setdefault(case, {})[name] = outcome
                print(f"{case}, {name}: {outcome}", file=sys.stderr)
    if arguments.json:
        json.dump({"results": results, "notes": notes}, arguments.json, indent=1)
    header = ["Case", *(f"{name} {importlib.metadata.version(name)}" for name in names)]
    rows = [[case, *outcomes.values()] for case, outcomes in results.items()]
    print(tables.layout([header, *rows], markdown=True), *notes, sep="\n\n")


if __name__ == "__main__":
    main()
