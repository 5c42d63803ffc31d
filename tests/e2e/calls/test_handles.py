"""Handles: copied once, mapped everywhere, and private to each reader's writes."""

import mmap
import os
import signal
import subprocess
import types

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


def test_a_large_value_arrives_whole_if_a_fork_forbids_its_seal_or_a_helper_fails(monkeypatch):
    from gpud._system import filling

    values = np.arange((150 << 20) // 8 + 3)
    populate, children = filling.libc.madvise, []

    def fork_once(*arguments):
        if not children:
            children.append(os.fork() or signal.pause())
        return populate(*arguments)

    for madvise in (populate, lambda *_: -1, fork_once):
        monkeypatch.setattr(filling, "libc", types.SimpleNamespace(madvise=madvise))
        try:
            assert np.array_equal(gpud.share((values[:5], values)).get()[1], values)
        finally:
            for child in children:
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
    assert children or len(os.sched_getaffinity(0)) == 1
