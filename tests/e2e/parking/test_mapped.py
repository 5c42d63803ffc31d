"""Memory that is mapped from a file stays mapped, and gpud's own work takes none of a limit."""

import contextlib
import os

import gpud
import pytest
import torch
from support import blank_bytes
from workloads import MIB, Box, take_host

COUNT = 16 * MIB


def total(own):
    return float(own.weights.sum(dtype=torch.float32))


def anonymous_bytes():
    with open("/proc/self/status") as status:
        return int(status.read().split("RssAnon:")[1].split()[0]) << 10


@pytest.mark.parametrize("is_replaced_first", [False, True])
def test_mapped_weights_cost_only_their_changed_pages_and_outlive_their_file(
    tmp_path, is_replaced_first
):
    path = tmp_path / "weights.pt"
    torch.save(torch.zeros(COUNT), path)
    learn = gpud.learner(lambda: Box(weights=torch.load(path, mmap=True)))
    gpud.apply(learn, lambda own: own.weights[5000:5003].fill_(1).numel())
    before = learn.run(anonymous_bytes)
    for _ in range(2):
        torch.save(torch.ones(COUNT), tmp_path / "other.pt")
        if is_replaced_first:
            os.replace(tmp_path / "other.pt", path)
        receipt = gpud.park(learn)
        assert 0 < receipt.snapshot_bytes < blank_bytes() + MIB
        assert "snapshot" in repr(receipt)
        if not is_replaced_first:
            os.replace(tmp_path / "other.pt", path)
        assert gpud.apply(learn, total) == 3
    assert learn.run(anonymous_bytes) < before + 48 * MIB
    assert torch.load(path).all()


def test_what_a_restore_could_inflate_stays_within_its_limit(no_torch, watch):
    # With its names bound, the worker does not import this module, and so torch.
    def make(Box=Box, MIB=MIB):
        import numpy

        replay = numpy.zeros(400 * MIB, numpy.uint8)
        replay[[5, 200 * MIB]] = 1, 2
        return Box(replay=replay, scores=[[0.5] * 1000 for _ in range(4000)])

    events = watch()
    learn = gpud.learner(make, memory="100MiB")
    assert gpud.park(learn).snapshot_bytes < 40 * MIB
    assert gpud.apply(learn, lambda own: own.replay.nonzero()[0].tolist()) == [5, 200 * MIB]
    witness = gpud.learner(Box, name="witness", memory="40MiB")
    with contextlib.suppress(gpud.MemoryLimitExceeded):
        witness.run(take_host, 80 * MIB)
    events.learner("ended", name="witness")
    assert learn.echo(1) == 1


def test_a_large_handle_stays_shared():
    data = gpud.share(torch.full((COUNT,), 2.0))
    learn = gpud.learner(lambda data: Box(weights=data), data)
    assert gpud.park(learn).snapshot_bytes < blank_bytes() + MIB
    data.release()
    assert gpud.apply(learn, total) == 2 * COUNT


def test_held_files_outlast_the_daemon(serve, tmp_path):
    daemon = serve()
    for number in range(20):
        (tmp_path / str(number)).write_text(str(number))
    learn = gpud.learner(lambda: Box(files=[open(tmp_path / str(n)) for n in range(20)]))  # noqa: SIM115
    gpud.park(learn)
    for number in range(20):
        (tmp_path / str(number)).unlink()
    daemon.process.kill()
    daemon.process.wait()
    daemon.start()
    assert gpud.apply(learn, lambda own: [int(each.read()) for each in own.files]) == [*range(20)]


def test_a_report_or_a_refused_park_does_not_count_against_a_limit(watch):
    events = watch()
    learn = gpud.learner(lambda Box=Box: Box(started=(n for n in range(2))), memory="40MiB")
    gpud.apply(learn, lambda own: next(own.started))
    gpud.memory(learn)
    with pytest.raises(gpud.TransferError):
        gpud.park(learn)
    witness = gpud.learner(Box, name="witness", memory="40MiB")
    with contextlib.suppress(gpud.MemoryLimitExceeded):
        witness.run(take_host, 80 * MIB)
    events.learner("ended", name="witness")
    assert learn.echo(1) == 1
    with pytest.raises(gpud.MemoryLimitExceeded):
        learn.run(take_host, 80 * MIB)
        while True:
            learn.echo(1)
