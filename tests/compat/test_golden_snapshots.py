"""Learners that the last release parked come back in this one's daemon and workers."""

import json
import struct
import sys
import tempfile
import zlib
from pathlib import Path

import gpud
import pytest
import stored
import typed
from support import Daemon, cli, script

pytestmark = pytest.mark.skipif(sys.version_info[:2] != stored.PYTHON, reason=stored.OTHER_PYTHON)

TRAINER = Path(__file__).with_name("trainer.py").read_text()


@pytest.fixture(scope="module")
def shared_daemon():
    """A daemon that has adopted a parked learner for each golden snapshot, under its name."""
    names = [path.stem.removeprefix("snapshot-") for path in stored.GOLDEN.glob("snapshot-*")]
    snapshots = {name: stored.read_snapshot(name) for name in names}
    snapshots["parked-1"] = (stored.GOLDEN / "parked-1.bin").read_bytes()
    later = b"gpudpark\x09".ljust(48, b"\0")
    snapshots["parked-9"] = later + struct.pack("<I", zlib.crc32(later))
    with tempfile.TemporaryDirectory(prefix="gpud-") as folder, pytest.MonkeyPatch.context() as env:
        env.setenv("GPUD_SOCKET", f"{folder}/s")
        # Parking reads every imported module, so the stand-ins have no torch.
        env.setenv("GPUD_PRELOAD", "")
        env.setenv("CUDA_VISIBLE_DEVICES", "")
        env.setenv("OMP_WAIT_POLICY", "passive")
        daemon = Daemon(Path(folder, "s"))
        try:
            park = "for name in sys.argv[1:]: gpud.learner(list, name=name, keep=True).purge()"
            script(park, *snapshots)
            daemon.process.terminate()
            daemon.process.wait()
            stored.replace_snapshots(daemon.socket, snapshots)
            daemon.start()
            yield daemon
        finally:
            daemon.stop()


def test_format_1_is_restored_and_a_later_format_is_refused():
    def inspect(own):
        model, optimizer = own["model"], own["optimizer"]
        assert optimizer.param_groups[0]["params"][0] is model.weight
        assert own["row"].data_ptr() == model.weight[1].data_ptr()
        momentum = optimizer.state[model.weight]["momentum_buffer"]
        return model.weight.tolist(), model.weight.grad.tolist(), momentum.tolist()

    assert gpud.apply(gpud.attach("parked-1"), inspect) == ([[0.5], [1.5]], [[1], [1]], [[1], [1]])
    later = gpud.attach("parked-9")
    with pytest.raises(gpud.Error, match="has format 9, and this release reads formats 1 to 3"):
        gpud.apply(later, inspect)
    assert gpud.info(later).state == "parked"


@pytest.fixture(scope="module")
def unbroken_losses(shared_daemon):
    """Those of the steps after the third, at which the golden trainers were parked."""
    return json.loads(script(f"{TRAINER}\nprint(gpud.learner(Trainer, seed=1).train(9)[3:])"))


@pytest.mark.parametrize("parked_on", ["cpu", "cuda"])
def test_training_goes_on_and_can_be_parked_again(parked_on, unbroken_losses):
    # A client that has imported torch would send its own random state.
    source = """
        learn = gpud.attach(sys.argv[1])
        losses = learn.train(3)
        learn.purge()
        print(losses + learn.train(3))
    """
    losses = json.loads(script(source, f"trainer-{parked_on}"))
    assert losses == pytest.approx(unbroken_losses, rel=1e-9)


@pytest.mark.parametrize("loss", typed.LOSSES)
def test_typed_training_goes_on(loss, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    typed.write_files(tmp_path)
    typed.create(cli, f"unbroken-{loss}", loss)
    typed.train(cli, f"unbroken-{loss}")
    expected = typed.train(cli, f"unbroken-{loss}")
    assert expected[:2] == (6, 2)
    assert typed.train(cli, f"typed-{loss}") == pytest.approx(expected, rel=1e-9)
    scores = [cli("evaluate", f"{n}-{loss}", "--data", "data.npz") for n in ("typed", "unbroken")]
    assert scores[0].stdout == scores[1].stdout


def test_tensors_arrays_and_loaders():
    def inspect(own):
        import torch

        weight = own["weight"]
        assert type(weight) is torch.nn.Parameter and weight.tolist() == [[0, 1, 2], [3, 4, 5]]
        # Through the view and the hook, on top of the gradient that it had.
        own["transposed"].sum().backward()
        assert weight.grad.tolist() == [[11, 11, 11]] * 2
        assert own["result"].equal(weight * 2)
        with pytest.raises(RuntimeError, match="before the learner was parked"):
            own["result"].sum().backward()
        assert own["storage"].data_ptr() == weight.data_ptr()
        assert own["typed_storage"].dtype == torch.int16
        assert own["typed_storage"]._untyped_storage.tolist() == [1, 0, 2, 0]
        assert own["sparse"].is_sparse and own["sparse"].to_dense().equal(torch.eye(2))
        assert own["device"] == torch.device("cpu")
        drawn = torch.rand(8, generator=torch.Generator().manual_seed(3))
        assert torch.rand(3, generator=own["generator"]).equal(drawn[5:])
        assert own["loader"]._iterator is not None
        assert [batch.tolist() for (batch,) in own["loader"]] == [[0, 1], [2, 3]]
        own["array"][2] = -1
        assert own["every_other"][:3].tolist() == [0, -1, 4]

    gpud.apply(gpud.attach("tensors"), inspect)


def test_handles_patches_settings_and_what_a_caller_lent():
    def inspect(own):
        import fractions
        import os

        assert (own.data, own.read_global()) == (b"an argument", ["a global"])
        assert own.itself() is own and own.file.closed
        assert type(own.error) is FileNotFoundError
        assert (own.error.errno, own.error.filename, own.error.epoch) == (2, "weights", 3)
        assert own.encode("a") == b"a" and own.encode.__globals__ is vars(os)
        assert own.isolate(abs).__wrapped__ is abs
        assert os.environ["GOLDEN"] == "set in the worker"
        assert fractions.Fraction(1, 4).doubled() == 0.5
        with pytest.raises(gpud.Error, match="the client that owns this object has gone"):
            own.tell("anyone")
        import fastcore.basics

        assert fastcore.basics.defaults.greet("you") == "hello, you"

    gpud.apply(gpud.attach("objects"), inspect)


def test_fastai_loaders():
    def batches(own):
        return [batch.tolist() for batch in own["loaders"].train]

    assert gpud.apply(gpud.attach("fastai"), batches) == [[0, 1], [2, 3]]


def test_cells_keep_their_variables_and_their_notebook():
    def shell(_):
        from IPython import get_ipython

        return type(get_ipython()).__name__

    learn = gpud.attach("cells")
    assert (learn.start, learn.add(4), learn.total) == (10, 15, 15)
    # Only the snapshot's list of modules says that this worker is a notebook's.
    assert gpud.apply(learn, shell) == "ZMQInteractiveShell"
    learn.purge()
    assert (learn.add(1), gpud.apply(learn, shell)) == (16, "ZMQInteractiveShell")


def test_a_widget_keeps_its_channel():
    def inspect(own):
        import comm
        from IPython import get_ipython

        own.bar.value += 1
        assert own.bar.value == 4
        assert type(own.bar.comm) is comm.create_comm
        assert type(own.kernel) is type(get_ipython().kernel)

    gpud.apply(gpud.attach("widget"), inspect)
