"""The cases of peers.py, which runs this file once for each case and peer.

Each returns what happened, with what fell short in bold.
"""

import functools
import os
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peer_faults as faults
import procs
from peer_drivers import PEERS, Peer
from peer_watch import (
    CAUSES,
    HUNG,
    PATIENCE,
    announced,
    attempt,
    begin,
    bold,
    is_free,
    names_cause,
    seconds_until,
    text_of,
)

Start = Callable[[], Peer]


def descendants(start: Start, folder: Path) -> str:
    """Destroys a worker that has started children of four kinds.

    All should be gone when the destroy returns, and another worker should be unharmed.
    """
    peer, bystander = start(), start()
    kinds = ["child", "setsid", "double fork", "forking chain"]
    for kind in kinds:
        peer.call(faults.start_child, kind, folder / kind)
        announced(folder / kind)
    other = bystander.call(os.getpid)
    hung = attempt(peer.destroy) is HUNG

    def left() -> list[str]:
        return [kind for kind in kinds if not is_free(folder / kind)]

    found = [bold("destroy hangs")] * hung
    if not left():
        found.append("all gone when destroy returns")
    elif (seconds := seconds_until(lambda: not left())) is not None:
        found.append(bold(f"all gone {seconds:.1f} s after destroy returns"))
    else:
        found.append(bold(f"leaks: {', '.join(left())}"))
    harmed = attempt(bystander.call, os.getpid) != other
    return "; ".join(found + [bold("harms another worker")] * harmed)


def killed(start: Start, folder: Path) -> str:
    """Kills the worker during a call, while a forked child holds its descriptors.

    The call should fail within a second and name the signal, and the child should go.
    """
    peer = start()
    peer.call(faults.start_child, "child", folder / "child")
    announced(folder / "child")
    call = begin(peer.call, faults.linger, folder / "worker")
    os.kill(announced(folder / "worker"), signal.SIGKILL)
    if (seconds := seconds_until(call.done)) is None:
        found = bold("hangs")
    else:
        is_named = names_cause(call.result(), "out of memory")
        found = bold(f"error in {seconds:.2f} s", seconds > 1)
        found += ", names the signal" if is_named else f", {bold('no signal named')}"
    leaks = seconds_until(lambda: is_free(folder / "child")) is None
    return f"{found}; {bold('child leaks') if leaks else 'child gone'}"


def crashes(start: Start, folder: Path) -> str:
    """A segfault, `os._exit(0)` and the OOM killer, each at four moments of a call.

    The moments are while the worker unpickles arguments, runs, pickles a result and sends 256 MiB.
    The error should give the signal or exit code, and the last of standard error. A list of all
    possible causes does not count. The OOM killer needs a writable memory cgroup.
    """
    ways = list(CAUSES)[: 3 if os.environ["SMALL_CGROUP"] else 2]
    hangs, errors, tried = 0, [], 0
    for how in ways:
        for stage in ("unpickling", "running", "pickling", "sending"):
            peer = start()
            peer.call(os.getpid)
            if stage == "unpickling":
                outcome = attempt(peer.call, id, faults.Bomb(how, stage))
            else:
                outcome = attempt(peer.call, faults.crash_in, stage, how)
            # A result that was sent whole before the crash is no trial.
            tried += outcome is HUNG or isinstance(outcome, BaseException)
            hangs += outcome is HUNG
            if isinstance(outcome, BaseException):
                errors.append((outcome, how))
                print(how, stage, text_of(outcome))
            else:
                print(how, stage, "hangs" if outcome is HUNG else "was delivered")
    named = sum(names_cause(*each) for each in errors)
    quoted = sum(faults.LAST_WORDS in text_of(error) for error, _ in errors)
    found = [
        bold(f"an error in {len(errors)} of {tried}" + f", {hangs} hang" * bool(hangs), hangs),
        bold(f"the cause in {named}", named < tried),
        bold(f"stderr in {quoted}", quoted < tried),
    ]
    return "; ".join(found)


def _be_a_victim(name: str, folder: Path, state: str) -> None:
    file = folder / "worker"
    starting = functools.partial(faults.linger, file) if state == "starting" else dict
    peer = PEERS[name](folder, starting)
    peer.call(faults.linger, file, True) if state == "in C" else peer.call(faults.announce, file)
    time.sleep(90)


def client_killed(start: Start, folder: Path) -> str:
    """Kills the client while its worker is idle, starting, or in C with the GIL held.

    The worker should be gone within a second.
    """
    found = []
    for state in ("idle", "starting", "in C"):
        (folder / "worker").unlink(missing_ok=True)
        with subprocess.Popen([sys.executable, *sys.argv, state]) as client:
            worker = announced(folder / "worker")
            time.sleep(0.5)
            client.kill()
            seconds = seconds_until(lambda worker=worker: not procs.is_running(worker))
        text = "leaks" if seconds is None else f"gone in {seconds:.2f} s"
        found.append(bold(f"{state}: {text}", seconds is None or seconds > 1))
    return "; ".join(found)


def exceptions(start: Start, folder: Path) -> str:
    """Raises five awkward exceptions.

    Each should keep its type, or come as another error that gives its name and message. The worker
    should live.
    """
    kinds = {
        "TwoArguments": "two arguments",
        "HoldsALock": "lock",
        "WorkerOnly": "worker's module",
        "LookupError": "chained",
        "SystemExit": "SystemExit",
    }
    typed, wrapped, lost, died = [], [], [], []
    for kind, label in kinds.items():
        peer = start()
        worker = peer.call(os.getpid)
        error = attempt(peer.call, faults.fail, kind, "its", "own message", folder)
        text = text_of(error) if isinstance(error, BaseException) else ""
        print(kind, text)
        if "its own message" not in text or kind not in text:
            lost.append(label + " (hangs)" * (error is HUNG))
        else:
            is_typed = any(cls.__name__ == kind for cls in type(error).__mro__)
            (typed if is_typed else wrapped).append(label)
        if attempt(peer.call, os.getpid) != worker:
            died.append(label)
    found = [f"{len(typed)} keep their type", f"{len(wrapped)} in another error"][
        : 1 + bool(wrapped)
    ]
    found += [bold(f"lost: {', '.join(lost)}")] * bool(lost)
    return "; ".join(found + [bold(f"worker lost: {', '.join(died)}")] * bool(died))


def writes(start: Start, folder: Path) -> str:
    """Normalises a shared array in place, which should work and be seen by no one else."""
    import numpy as np

    peer, other = start(), start()
    array = np.full(1 << 20, 2.0)
    shared = peer.share(array)
    peer.call(os.getpid)
    if isinstance(result := attempt(peer.call, faults.normalise, shared), BaseException):
        return bold("refused: read-only" if "read-only" in text_of(result) else repr(result))
    if result != 1 or other.call(faults.largest, shared) != 2 or array.max() != 2:
        return bold("the write is wrong, or others see it")
    return "works, unseen" + (", on a copy sent with each call" if shared is array else "")


def _interrupted(when: Callable[[], object], action: Callable[..., Any], *arguments: Any) -> bool:
    """Presses Ctrl-C as a terminal does. This process leads a group of its own."""
    assert os.getpgrp() == os.getpid()
    begin(lambda: (when(), os.killpg(os.getpid(), signal.SIGINT)))
    try:
        action(*arguments)
        time.sleep(PATIENCE)
    except KeyboardInterrupt as interrupt:
        frames = traceback.extract_tb(interrupt.__traceback__)
        return len(frames) > 1
    return False


def ctrl_c(start: Start, folder: Path) -> str:
    """Interrupts a training loop, and the transfer of 512 MiB.

    The call should stop, the worker should keep its state, the next call should get its own reply,
    and another worker should live.
    """
    signal.signal(signal.SIGINT, signal.default_int_handler)
    found = []
    for moment in ("call", "transfer"):
        peer, bystander, file = start(), start(), folder / moment
        other = bystander.call(os.getpid)
        if moment == "call":
            landed = _interrupted(lambda f=file: announced(f), peer.call, faults.train, file, 9000)
        else:
            peer.call(faults.train, file, 1)
            landed = _interrupted(lambda: time.sleep(0.05), peer.call, len, b"x" * (512 << 20))
        reply, wrong = attempt(peer.call, faults.has_trained, moment), []
        if reply != (moment, True):
            failure = "next call hangs" if reply is HUNG else "next call fails"
            wrong.append("state lost" if reply == (moment, False) else failure)
        wrong += ["another worker dies"] * (attempt(bystander.call, os.getpid) != other)
        wrong += ["the signal came too late"] * (not landed)
        found.append(bold(f"mid-{moment}: {', '.join(wrong) or 'state kept'}", wrong))
    return "; ".join(found)


CASES = {
    "descendants": descendants,
    "worker-killed": killed,
    "crashes": crashes,
    "client-killed": client_killed,
    "exceptions": exceptions,
    "shared-write": writes,
    "ctrl-c": ctrl_c,
}


def main(case: str, name: str, folder: Path, *victim: str) -> None:
    if victim:
        return _be_a_victim(name, folder, *victim)
    try:
        outcome = CASES[case](lambda: PEERS[name](folder), folder)
    except Exception as error:
        traceback.print_exc()
        outcome = bold(f"the case failed: {type(error).__name__}")
    (folder / "outcome").write_text(outcome)
    # A broken pool can hang in its exit handler. peers.py ends what is left.
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]), *sys.argv[4:])
