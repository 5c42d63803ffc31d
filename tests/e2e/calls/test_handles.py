"""Handles: copied once, mapped everywhere, and private to each reader's writes."""

import errno
import mmap
import os
import resource
import signal
import subprocess
import threading

import gpud
import numpy as np
import psutil
import pytest
import torch
from administration import configure
from support import script, status
from workloads import MIB, Box


def test_a_handle_arrives_as_its_value_whether_passed_captured_or_nested():
    data = gpud.share({"x": torch.arange(5000), "y": np.ones(5000)})
    assert data.nbytes == pytest.approx(80_000, abs=2000)
    assert gpud.learner(lambda value: Box(n=len(value["x"])), data).n == 5000
    assert gpud.isolated(lambda: data["y"].sum())() == 5000
    outer = gpud.share([gpud.share("inner"), 2])
    assert gpud.learner(Box).echo({"key": outer}) == {"key": ["inner", 2]}
    assert outer.get() == ["inner", 2]


@pytest.mark.parametrize("ones", [torch.ones, np.ones])
def test_workers_map_a_handle_and_do_not_copy_it(ones):
    data = gpud.share(ones(50 * MIB))
    learn = gpud.learner(lambda value: Box(value=value), data)
    assert gpud.apply(learn, lambda box: float(box.value.max())) == 1
    assert learn.destroy().freed_bytes < 50 * MIB


def test_a_write_to_a_shared_array_is_seen_by_no_one_else():
    def normalise(box):
        for each in box.value:
            each /= 4
        return [float(each[-1]) for each in box.value]

    data = gpud.share((np.full(MIB, 4.0), torch.full((MIB,), 4.0)))
    first, second = (gpud.learner(lambda value: Box(value=value), data) for _ in range(2))
    assert gpud.apply(first, normalise) == [1, 1]
    data.get()[0][:] = 0
    for value in (second.value, data.get(), first.echo(data)):
        assert [float(each[-1]) for each in value] == [4, 4]


def test_a_workers_object_is_shared_without_passing_through_the_client():
    learn = gpud.learner(torch.nn.Linear, 4000, 4000)
    expected, before = learn(torch.ones(4000)), psutil.Process().memory_info().rss
    saved = gpud.share(learn)
    assert psutil.Process().memory_info().rss - before < 16 * MIB < saved.nbytes
    learn.destroy()
    assert torch.allclose(gpud.learner(saved)(torch.ones(4000)), expected, atol=1e-5)
    assert isinstance(saved.get(), torch.nn.Linear)


def test_release_ends_a_handle_but_not_the_views_of_it():
    data = gpud.share(np.arange(MIB))
    learn, view = gpud.learner(lambda value: Box(value=value), data), data.get()
    assert [(h.id, h.nbytes) for h in gpud.status().handles] == [(data.id, data.nbytes)]
    outer = gpud.share([data])
    data.release()
    data.release()
    assert [h.id for h in gpud.status().handles] == [outer.id]
    assert view[-1] == gpud.apply(learn, lambda box: box.value[-1]) == MIB - 1
    for use in (data.get, outer.get, lambda: learn.echo(data), lambda: learn.echo(outer)):
        with pytest.raises(gpud.HandleReleased, match="share the value again"):
            use()
    assert learn.echo(1) == 1


def test_a_dropped_handle_is_released(watch):
    events = watch()
    dropped = gpud.share(b"x").id
    events.wait("handle released", id=dropped)
    assert status()["handles"] == []


def test_more_handles_than_the_client_has_descriptors():
    out = script("""
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        handles = [gpud.share(n) for n in range(300)]
        print(gpud.isolated(sum)(handles))
    """)
    assert out == "44850\n"


def test_handles_do_not_use_dev_shm(serve, folder):
    mount = 'mount -t tmpfs -o size=64k tmpfs /dev/shm && exec "$@"'
    tiny = ["unshare", "--mount", "sh", "-c", mount, "sh"]
    if subprocess.run([*tiny, "true"], capture_output=True).returncode:
        pytest.skip("cannot mount a private /dev/shm")
    serve("--config", configure(folder, "access.allow_other_namespaces = true"), wrapper=tiny)

    def client_and_worker():
        import numpy

        data = gpud.share(numpy.ones(8 * MIB))
        return os.statvfs("/dev/shm").f_blocks, gpud.isolated(lambda: data * 2)().sum()

    assert gpud.isolated(client_and_worker)() == (16, 16 * MIB)


def test_a_value_larger_than_the_machine_is_refused_with_figures():
    nbytes = 2 * (psutil.virtual_memory().total + psutil.swap_memory().total)
    untouched = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | 0x4000)  # MAP_NORESERVE
    with pytest.raises(gpud.HostMemoryError, match=r"GiB is needed, and .* is free") as caught:
        gpud.share(np.frombuffer(untouched, np.uint8))
    assert caught.value.free_bytes < nbytes <= caught.value.needed_bytes
    assert gpud.status().handles == []


def test_a_value_larger_than_the_cgroups_room_is_refused(small_cgroup):
    out = script("""
        import os, pathlib
        pathlib.Path(os.environ["SMALL_CGROUP"], "cgroup.procs").write_text("0")
        try:
            gpud.share(b"x" * (130 << 20))
        except gpud.HostMemoryError as error:
            print(error.free_bytes < error.needed_bytes, gpud.share(b"ok").get())
    """)
    assert out == "True b'ok'\n"


def test_a_large_value_arrives_whole_whatever_the_kernel_refuses(monkeypatch):
    from gpud._system import filling, memory

    # Its parts begin and end inside the slices that threads take.
    values = np.arange((20 << 20) // 8 + 3)
    parts = [values[:5], values, -values, values[:0], values[7:300_000] * 2]
    advise, children = memory.advise, []

    def without_huge_pages(address, length, advice):
        return errno.EINVAL if advice == memory.MADV_COLLAPSE else advise(address, length, advice)

    def fork_once(*arguments):
        """The child has the mapping too, which forbids the seal."""
        with forking:
            if not children:
                children.append(os.fork() or signal.pause())
        return advise(*arguments)

    forking = threading.Lock()
    monkeypatch.setattr(filling, "_SMALL_PAGES_THREADED_FROM_BYTES", 0)
    for madvise in (advise, without_huge_pages, lambda *_: errno.EINVAL, fork_once):
        monkeypatch.setattr(memory, "advise", madvise)
        try:
            arrived = gpud.share([each.copy() for each in parts]).get()
            assert all(np.array_equal(*pair) for pair in zip(arrived, parts, strict=True))
        finally:
            for child in children:
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
    assert children


def test_a_large_handle_is_read_by_huge_pages_and_a_write_to_one_stays_private(monkeypatch):
    from gpud._system import filling

    monkeypatch.setattr(filling, "_STAKE_SECONDS", 60)
    with mmap.mmap(-1, 4 * MIB, flags=mmap.MAP_PRIVATE) as probe:
        probe.write(b"x" * len(probe))
        try:
            probe.madvise(25)  # MADV_COLLAPSE
        except OSError:
            pytest.skip("this kernel gives no huge pages now")

    def read_and_write(values):
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        total = int(values.sum())
        faults = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before
        values[len(values) // 2] = 5
        return total, faults

    data, box = gpud.share(np.ones(8 * MIB, np.int64)), gpud.learner(Box)
    for _ in range(2):
        total, faults = gpud.apply(box, lambda _, values: read_and_write(values), data)
        assert total == 8 * MIB
    # Small pages would take over 1,000.
    assert faults < 500


def test_a_mapping_suits_huge_pages_though_another_thread_takes_its_room(monkeypatch):
    from gpud._system import memfds, memory

    find, rivals = memory._aligned_room, []

    def find_and_lose_once(length):
        room = find(length)
        if not rivals:
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
            rivals.append(memory.libc.mmap(room, mmap.PAGESIZE, 0, flags, -1, 0))
        return room

    monkeypatch.setattr(memory, "_aligned_room", find_and_lose_once)
    file = memfds.write([bytes(3 * MIB + 1)])
    address = memory.address(memory.map_file(file.fileno(), 3 * MIB + 1))
    memory.libc.munmap(rivals[0], mmap.PAGESIZE)
    assert address % memory.HUGE_PAGE_BYTES == 0


def test_no_value_waits_for_slow_huge_pages(monkeypatch):
    from gpud._system import filling, memory

    advise, asked = memory.advise, []

    def madvise(address, length, advice):
        if advice == memory.MADV_COLLAPSE:
            return asked.append(length // MIB) or 0
        return advise(address, length, advice)

    monkeypatch.setattr(memory, "advise", madvise)
    monkeypatch.setattr(filling, "_SAVED_SECONDS", -1)
    huge_mib = []
    for _ in range(3):
        assert gpud.share(np.ones(5 * MIB, np.int64)).get().sum() == 5 * MIB
        huge_mib.append(sum(asked))
        asked.clear()
    # Each of up to four threads may try one page.
    assert all(0 < each <= 8 for each in huge_mib)


def test_a_limit_on_file_size_is_named_and_not_taken_for_a_lack_of_memory():
    def limit(_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (16 * MIB, -1))

    box = gpud.learner(Box)
    gpud.apply(box, limit)
    for nbytes in (20 * MIB, 40 * MIB):
        with pytest.raises(gpud.HostMemoryError, match=r"file to 16.* MiB.*\n.*raise `ulimit -f`"):
            gpud.apply(box, lambda _, nbytes: np.ones(nbytes, np.uint8), nbytes)
    gpud.apply(box, lambda box: setattr(box, "held", np.ones(20 * MIB, np.uint8)))
    with pytest.raises(gpud.DaemonError, match="the learner is as it was; raise `ulimit -f`"):
        gpud.park(box)
