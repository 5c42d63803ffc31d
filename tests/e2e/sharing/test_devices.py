"""Placement, attribution and verdicts on GPUs, through the simulated NVML library."""

import os
import signal

import gpud
import pytest
from support import cli, eventually, is_gone, start_script, status, wait_for_exit
from workloads import GIB, Box, fork_child, take_gpu


def visible(learn):
    return learn.run(lambda: os.environ["CUDA_VISIBLE_DEVICES"])


def used(index):
    return gpud.status().devices[index].used_bytes


@pytest.fixture
def stranger(gpus):
    """Starts a process that gpud did not, with memory on a GPU."""
    started = []

    def start(nbytes, gpu):
        source = f"import workloads; print(workloads.take_gpu({nbytes}, gpu={gpu})); input()"
        started.append(start_script(source))
        started[-1].stdout.readline()
        return started[-1]

    yield start
    for each in started:
        each.kill()
        each.communicate()


def test_a_receipt_counts_what_the_driver_gave_back(gpus):
    gpus.serve()
    learn = gpud.learner(Box)
    learn.run(take_gpu, 3 * GIB // 2)
    assert gpud.info(learn).used_bytes == used(0) == 3 * GIB // 2
    receipt = learn.destroy()
    assert (receipt.freed_bytes, receipt.residual_bytes, receipt.verified) == (
        3 * GIB // 2,
        0,
        True,
    )
    assert repr(receipt).startswith("freed 1.5 GiB on cuda:0 in ")
    assert repr(receipt).endswith(" s, verified")
    assert used(0) == 0


def test_a_learner_goes_to_the_gpu_with_the_most_free_memory(gpus, stranger):
    gpus.serve()
    for gpu, nbytes in enumerate([4 * GIB, 3 * GIB, GIB, 2 * GIB]):
        stranger(nbytes, gpu)
    first = gpud.learner(Box)
    assert (gpud.info(first).devices, visible(first)) == (["cuda:2"], "2")
    first.run(take_gpu, 8 * GIB)
    pair = gpud.learner(Box, gpus=2)
    assert visible(pair) == "1,3"
    pair.run(take_gpu, GIB, 1)
    lines = [(d.device, d.freed_bytes, d.verified) for d in pair.destroy().devices]
    assert lines == [("cuda:1", 0, True), ("cuda:3", GIB, True)]


@pytest.mark.parametrize(
    ("variable", "options", "names", "indices"),
    [
        ("3,1", {"device": "cuda:0"}, ["cuda:0"], [3]),
        ("3,1", {"device": 1}, ["cuda:1"], [1]),
        ("3, 1", {"device": [1, 0]}, ["cuda:1", "cuda:0"], [1, 3]),
        ("3,1", {}, ["cuda:0"], [3]),
        ("GPU-20000000-5a5a-5a5a-5a5a-5a5a5a5a5a5a", {}, ["cuda:0"], [2]),
        ("GPU-2,0", {"device": "GPU-0"}, ["cuda:1"], [0]),
        ("2,9,1", {"device": "cuda"}, ["cuda:0"], [2]),
        ("", {}, ["cpu"], []),
        ("-1", {}, ["cpu"], []),
        ("0", {"device": "cpu"}, ["cpu"], []),
        ("0", {"gpus": 0}, ["cpu"], []),
    ],
)
def test_devices_are_numbered_as_the_caller_sees_them(
    gpus, monkeypatch, variable, options, names, indices
):
    gpus.serve()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", variable)
    learn = gpud.learner(Box, **options)
    assert gpud.info(learn).devices == names
    # The caller's later changes follow it into the worker, except for this one.
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3")
    assert visible(learn) == ",".join(map(str, indices))


@pytest.mark.parametrize(
    ("variable", "options", "message"),
    [
        (
            "3,1",
            {"device": "cuda:2"},
            'no GPU "cuda:2": CUDA_VISIBLE_DEVICES="3,1" leaves 2 visible',
        ),
        ("3,1", {"device": "GPU-0"}, 'no GPU "GPU-0"'),
        ("2,9,1", {"gpus": 2}, "2 GPUs: .* leaves 1 visible"),
        ("", {"device": "cuda"}, "leaves 0 visible"),
        ("7", {}, "names none of this machine's 4 GPUs"),
        ("MIG-1234", {}, "names a MIG instance"),
        ("1,1", {}, "names a GPU twice"),
        ("0,1", {"device": [0, 0]}, "named twice"),
        ("0,1", {"device": "cuda:0", "gpus": 2}, "does not go with gpus=2"),
    ],
)
def test_a_device_that_the_caller_cannot_have_is_refused(
    gpus, monkeypatch, variable, options, message
):
    gpus.serve()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", variable)
    with pytest.raises(gpud.InvalidRequest, match=message):
        gpud.learner(Box, **options)


def test_children_count_toward_their_learner_and_strangers_are_left_alone(gpus, stranger):
    gpus.serve()
    gpus.set("foreign", 4 * GIB)
    other = stranger(3 * GIB, 0)
    learn = gpud.learner(Box, device=0)
    learn.run(take_gpu, GIB)
    learn.run(fork_child, lambda: take_gpu(2 * GIB))
    assert gpud.info(learn).used_bytes == 3 * GIB
    unmanaged = gpud.status().devices[0].unmanaged
    assert [(p.pid, p.used_bytes, p.uid) for p in unmanaged] == [
        (other.pid, 3 * GIB, os.getuid()),
        (5000000, 4 * GIB, None),
    ]
    assert "5000000 cuda:0 4.0 GiB unknown unknown" in " ".join(cli("status").stdout.split())
    receipt = learn.destroy()
    assert (receipt.freed_bytes, receipt.devices[0].processes, receipt.verified) == (
        3 * GIB,
        2,
        True,
    )
    cli("destroy", "--all")
    assert other.poll() is None


def test_destroy_waits_for_a_driver_that_frees_late(gpus, stranger, background):
    gpus.serve("--reclaim-timeout", "80s")
    leaving = stranger(5 * GIB, 0)
    learn = gpud.learner(Box, device=0)
    learn.run(take_gpu, 2 * GIB)
    pid = gpud.info(learn).pid
    # The stranger's exit frees more than the learner held, and must not pass for it.
    (held,) = gpus.folder.glob(f"alloc-0-{leaving.pid}-*")
    gpus.set("late")
    destroy = background(learn.destroy)
    wait_for_exit(pid)
    held.unlink()
    for _ in range(20):
        assert status()["learners"][0]["state"] == "draining"
    gpus.clear("late")
    assert (destroy.result().freed_bytes, destroy.result().verified) == (2 * GIB, True)


def test_memory_that_does_not_come_back_is_said_so_and_stays_charged(gpus, watch):
    gpus.serve("--reclaim-timeout", "1s")
    events, learn = watch(), gpud.learner(Box)
    learn.run(take_gpu, 2 * GIB)
    gpus.set("late")
    receipt = learn.destroy()
    assert (receipt.outcome, receipt.verified) == ("not freed", False)
    assert (receipt.freed_bytes, receipt.residual_bytes) == (0, 2 * GIB)
    assert "not freed (2.0 GiB left): the driver has not released its memory after 1 s" in repr(
        receipt
    )
    assert gpud.status().devices[0].unreclaimed_bytes == 2 * GIB
    assert "have not given back 2.0 GiB on cuda:0" in cli("status").stdout
    with pytest.warns(gpud.Warning, match="not freed"):
        gpud.isolated(take_gpu)(GIB)
    gpus.clear("late")
    events.wait("memory recovered")
    events.wait("memory recovered")
    assert gpud.status().devices[0].unreclaimed_bytes == 0


def test_memory_kept_by_a_dead_workers_child_comes_back(gpus, watch):
    gpus.serve()
    events, learn = watch(), gpud.learner(Box)
    learn.run(take_gpu, 2 * GIB)
    child = learn.run(fork_child, os.setsid)
    os.kill(gpud.info(learn).pid, signal.SIGKILL)
    receipt = events.learner("ended")["receipt"]
    # It died unmeasured, so there is no figure for what it held.
    assert (receipt["outcome"], receipt["freed_bytes"]) == ("verified", None)
    assert (used(0), is_gone(child)) == (0, True)


def test_one_learners_late_memory_never_passes_for_anothers(gpus, background):
    gpus.serve("--reclaim-timeout", "80s")
    learners, destroys = [gpud.learner(Box, device=0) for _ in range(2)], []
    pids = [gpud.info(each).pid for each in learners]
    for each in learners:
        each.run(take_gpu, GIB)
    gpus.set("late")
    for each, pid in zip(learners, pids, strict=True):
        destroys.append(background(each.destroy))
        wait_for_exit(pid)
    next(gpus.folder.glob(f"alloc-0-{pids[0]}-*")).unlink()
    for _ in range(20):
        assert pids[1] in [each["pid"] for each in status()["learners"]]
    gpus.clear("late")
    assert [each.result().freed_bytes for each in destroys] == [GIB, GIB]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("hide_pids", "does not list this learner's processes"),
        ("host_pids", "does not list this learner's processes"),
        ("no_bytes", "no memory figure for each process"),
        ("lost-0", "fell off the bus"),
    ],
)
def test_withheld_figures_are_unknown_and_never_zero(gpus, fault, reason):
    gpus.serve()
    learn = gpud.learner(Box, device=0)
    gpus.set(fault)
    learn.run(take_gpu, GIB)
    info = gpud.info(learn)
    assert info.used_bytes is None
    assert "unknown" in next(line for line in cli("status").stdout.splitlines() if info.id in line)
    receipt = learn.destroy()
    assert (receipt.outcome, receipt.freed_bytes, receipt.residual_bytes) == ("unknown", None, None)
    assert reason in receipt.reason
    assert is_gone(info.pid)


def test_a_hung_driver_delays_no_kill_and_no_cpu_learner(gpus):
    gpus.serve("--reclaim-timeout", "2s")
    learn = gpud.learner(Box)
    learn.run(take_gpu, GIB)
    pid = gpud.info(learn).pid
    gpus.set("hang")
    receipt = learn.destroy()
    assert is_gone(pid)
    assert (receipt.outcome, receipt.freed_bytes) == ("unknown", None)
    assert "NVML does not answer" in receipt.reason
    assert gpud.learner(Box, device="cpu").destroy().verified
    report = gpud.status()
    assert "NVML does not answer" in report.driver_error
    assert report.devices[0].used_bytes is None
    gpus.clear("hang")
    eventually(lambda: gpud.status().driver_error is None)
    assert gpud.learner(Box).destroy().verified


def test_a_lost_gpu_is_avoided_and_named(gpus):
    gpus.serve()
    gpus.set("lost-0")
    assert gpud.info(gpud.learner(Box)).devices == ["cuda:1"]
    with pytest.raises(gpud.DaemonError, match=r"cuda:0 cannot be used: .*fell off the bus"):
        gpud.learner(Box, device=0)
    assert "warning: cuda:0 cannot be used" in repr(gpud.status())


def test_a_broken_driver_is_an_error_and_never_a_quiet_cpu(gpus):
    gpus.set("init_error", 18)
    gpus.serve()
    with pytest.raises(gpud.DaemonError, match=r"(?s)version mismatch.*reboot"):
        gpud.learner(Box)
    assert gpud.learner(Box, device="cpu").echo(1) == 1
    assert cli("doctor", check=False).returncode == 1
    gpus.clear("init_error")
    assert gpud.info(gpud.learner(Box)).devices == ["cuda:0"]


@pytest.mark.parametrize(
    ("fault", "code", "words"),
    [
        ("none", 0, "freed 1.4 GiB on cuda:0"),
        ("late", 1, "not freed"),
        ("full", 1, "CUDA_ERROR_OUT_OF_MEMORY"),
    ],
)
def test_doctor_passes_only_if_the_probes_memory_comes_back(gpus, fault, code, words):
    gpus.serve("--reclaim-timeout", "1s")
    gpus.set(fault)
    done = cli("doctor", check=False, env=os.environ | gpus.env)
    assert "driver  NVIDIA 580.00" in done.stdout
    assert words in done.stdout + done.stderr
    assert done.returncode == code


def test_a_driver_with_longer_records_or_a_reserve_in_its_used_figure_is_read_right(gpus):
    gpus.set("early_535")
    gpus.set("reserved", 500 << 20)
    gpus.serve()
    learn = gpud.learner(Box)
    learn.run(take_gpu, GIB)
    assert gpud.status().devices[0].used_bytes == GIB
    receipt = gpud.destroy(learn)
    assert (receipt.outcome, receipt.freed_bytes) == ("verified", GIB)


def test_a_status_during_a_kill_does_not_change_its_figure(gpus, background):
    gpus.serve()

    def take():
        # Freeing these makes its exit go on for a while after the driver has let go.
        os.write(os.memfd_create("before"), bytes(200 << 20))
        take_gpu(GIB)
        os.write(os.memfd_create("after"), bytes(200 << 20))

    def lives():
        for _ in range(3):
            learn = gpud.learner(Box)
            learn.run(take)
            yield gpud.park(learn).freed_bytes

    freed = background(lambda: set(lives()))
    while not freed.done():
        gpud.status()
    assert freed.result() == {GIB}
