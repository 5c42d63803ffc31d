"""What tests run inside workers. It imports little, since every such worker imports it."""

import ctypes
import fcntl
import os
import signal
import sys
import time

MIB = 1 << 20
GIB = 1 << 30


class Box:
    """A learner with nothing in it."""

    def __init__(self, **attributes):
        vars(self).update(attributes)

    def run(self, function, *args):
        return function(*args)

    def echo(self, value):
        return value


def take_host(nbytes):
    """Parks touched memory where no `del` would find it."""
    vars(sys).setdefault("parked", []).append(b"x" * nbytes)


def _driver():
    return ctypes.CDLL(f"{os.environ['CUDA_SIM']}/lib/libcuda.so.1")


def own_gpu(ordinal=0):
    """The index of the simulated GPU that CUDA would give this process as cuda:`ordinal`."""
    return _driver().sim_gpu(ordinal)


def take_gpu(nbytes, ordinal=0, gpu=None):
    """Allocates on a simulated GPU, without a context: by default, on the worker's own cuda:0."""
    fd = _driver().sim_take(own_gpu(ordinal) if gpu is None else gpu, ctypes.c_uint64(nbytes))
    if fd < 0:
        raise RuntimeError(f"CUDA error {-fd}")
    return fd


def announce(fifo):
    with open(fifo, "w") as file:
        file.write(str(os.getpid()))


def sleep_for_ever(fifo=None):
    if fifo:
        announce(fifo)
    while True:
        time.sleep(0.05)


def spin_in_c(fifo):
    """Holds the GIL and lets no signal handler run."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGIO, signal.SIGINT})
    announce(fifo)
    sum(range(1 << 62))


def fork_child(prepare=lambda: None):
    """Forks a child that stays for ever, and returns its pid once it has prepared."""
    reader, writer = os.pipe()
    if os.fork() == 0:
        prepare()
        os.write(writer, str(os.getpid()).encode())
        sleep_for_ever()
    return int(os.read(reader, 32))


def _orphan():
    os.setsid()
    if os.fork():
        os._exit(0)


def grow_unruly_tree(lock_path):
    """Children of every evasive kind. All share a lock, which is free only when all are gone."""
    fcntl.flock(os.open(lock_path, os.O_CREAT | os.O_WRONLY), fcntl.LOCK_EX)
    pids = [fork_child(), fork_child(os.setsid), fork_child(_orphan)]
    if os.fork() == 0:
        # Bounded, so that a failing test cannot leave it running.
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline:
            _orphan()
        os._exit(0)
    return pids


def crash(how):
    print(f"about to {how}", file=sys.stderr)
    if how == "segfault":
        ctypes.string_at(0)
    elif how == "exit":
        os._exit(0)
    elif how == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    else:
        cgroup = os.environ["SMALL_CGROUP"]
        with open(f"{cgroup}/cgroup.procs", "w") as file:
            file.write("0")
        take_host(GIB)


class CrashesWhenUnpickled:
    def __init__(self, how):
        self.how = how

    def __reduce__(self):
        return crash, (self.how,)


class CrashesWhenPickled(Exception):
    def __reduce__(self):
        crash(*self.args)


def crash_while_sending(how):
    """Returns a large result, and dies once part of it has been written."""
    write = os.pwrite

    def partial(fd, data, at):
        if at > MIB:
            crash(how)
        return write(fd, data[:MIB], at)

    os.pwrite = partial
    return b"x" * (8 * MIB)


class SavedItsOwnWay:
    """It holds what no snapshot can, so that parking turns to its class's own pickling."""

    def __init__(self):
        self.started = (each for each in range(2))
        next(self.started)
