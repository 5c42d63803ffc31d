"""Training from the CLI, Rust and grpcio: it learns, it is exact, and it takes real files."""

# ruff: noqa: F401, F811  (fixtures are imported by name)

import json
import os
import pickle
import re
import runpy
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import cloudpickle
import gpud
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from support import GPUD, ROOT, cli, eventually, is_gone, status
from torch.nn import functional
from training import (
    DIGITS,
    Terminal,
    Transcript,
    api,
    daemon,
    digits,
    losses,
    module_daemon,
    report,
    stubs,
    train,
)

SOURCE = """\
import os, random
import torch
from torch import nn

def build():
    layers = nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 3)
    return nn.Sequential(*layers)

def one():
    return nn.Linear(6, 1)

def tokens():
    return nn.Sequential(nn.Embedding(16, 4), nn.Flatten(), nn.Linear(24, 3))

def huber(outputs, targets):
    return nn.functional.smooth_l1_loss(outputs, targets.float())

def unreduced(outputs, targets):
    return outputs

class Noisy(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)

    def forward(self, x):
        return super().forward(x * random.random() + torch.randn_like(x))

class Picky(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)

    def forward(self, x):
        if len(x) == 7:
            os._exit(3)
        if len(x) == 9:
            torch.empty(1 << 60, dtype=torch.uint8)
        if len(x) == 11:
            raise ValueError("not eleven" + "!" * 100_000)
        return super().forward(x)
"""
RANDOM = np.random.default_rng(0)
X, Y = RANDOM.integers(0, 16, (50, 6)).astype(np.float32), RANDOM.integers(0, 3, 50)


@pytest.fixture(autouse=True)
def files(daemon):
    Path("net.py").write_text(SOURCE)
    np.savez("data.npz", x=X, y=Y)


def create(*flags, name="net", model="net.py:build"):
    return report("create", name, "--model", model, "--replace", *flags)


def test_the_cli_learns_digits_and_goes_on_after_a_destroy(digits):
    source, data = (cli("put", name).stdout.strip() for name in ("model.py", "train.npz"))
    for seed in (0, 1):
        learner = create("--lr", 0.01, "--seed", seed, model=f"{source}:build")
        cli("train", "net", "--data", data, "--epochs", 15)
        cli("predict", "net", "--data", "test.npz", "-o", "preds.npy")
        accuracy = (np.load("preds.npy").argmax(1) == np.load("test.npz")["y"]).mean()
        assert accuracy >= 0.95
        assert report("evaluate", "net", "--data", "test.npz")["accuracy"] == accuracy
        assert report("destroy", "net")[0]["receipt"]["outcome"] == "verified"
        assert is_gone(learner["pid"])


def test_a_generated_python_client_learns_digits(digits, daemon, stubs):
    files = "model.py", "train.npz", "test.npz"
    command = [sys.executable, DIGITS / "grpc_client.py", daemon.socket, *files]
    out = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(stubs)}, text=True)
    accuracies = re.findall(r"accuracy ([\d.]+), OUTCOME_VERIFIED", out)
    assert len(accuracies) == 2 and min(map(float, accuracies)) >= 0.95


@pytest.mark.timeout(900)
@pytest.mark.skipif(not shutil.which("cargo"), reason="the example is built with cargo")
def test_the_rust_example_cross_validates_digits(digits):
    # With the features that `cargo test --workspace` has built it with already.
    build = ["cargo", "test", "--locked", "--workspace", "--no-run", "--message-format=json"]
    lines = subprocess.check_output(build, cwd=ROOT, text=True).splitlines()
    built = (json.loads(line).get("executable") or "" for line in lines)
    example = next(path for path in built if path.endswith("/examples/cross_validate"))
    folds = [f"fold{number}.npz" for number in range(3)]
    out = subprocess.check_output([example, "model.py", *folds], text=True)
    accuracies = re.findall(r"accuracy ([\d.]+), freed \d+ MiB, verified", out)
    assert len(accuracies) == 3 and min(map(float, accuracies)) >= 0.95
    assert status()["learners"] == status()["handles"] == []


def plain_loop(entry, loss, targets, make_optimizer, shuffle, autocast):
    build = runpy.run_path("net.py")[entry]
    torch.manual_seed(7)
    model, generator, history = build(), torch.Generator().manual_seed(7), []
    optimizer = make_optimizer(model.parameters())
    for _ in range(3):
        order = torch.randperm(50, generator=generator) if shuffle else torch.arange(50)
        for rows in order.split(16):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                value = loss(model(torch.tensor(X)[rows]), targets[rows])
            value.backward()
            optimizer.step()
            history.append(value.item())
    return history, model


LABELS, BITS = torch.tensor(Y), torch.tensor(Y % 2).float()[:, None]
RECIPES = {
    "": ("build", functional.cross_entropy, LABELS, torch.optim.Adam),
    "--precision bf16": ("build", functional.cross_entropy, LABELS, torch.optim.Adam),
    "--loss mse --optimizer sgd --lr 0.0001 --momentum 0.9 --nesterov": (
        *("one", functional.mse_loss, BITS),
        lambda parameters: torch.optim.SGD(parameters, 0.0001, momentum=0.9, nesterov=True),
    ),
    "--loss bce --optimizer AdamW --weight-decay 0.1 --beta1 0.8 --eps 1e-6": (
        *("one", functional.binary_cross_entropy_with_logits, BITS),
        lambda parameters: torch.optim.AdamW(parameters, 0.001, (0.8, 0.999), 1e-6, 0.1),
    ),
    "--loss huber": ("one", functional.smooth_l1_loss, BITS, torch.optim.Adam),
}


@pytest.mark.parametrize("flags", RECIPES)
def test_losses_and_weights_equal_those_of_a_plain_loop(flags):
    entry, _, targets, _ = RECIPES[flags]
    shuffle = "huber" not in flags
    expected, model = plain_loop(*RECIPES[flags], shuffle, "bf16" in flags)
    np.savez("data.npz", x=X, y=targets.flatten().long())
    create("--seed", 7, *flags.split(), model=f"net.py:{entry}")
    options = "--epochs 3 --batch-size 16 --valid data.npz" + " --no-shuffle" * (not shuffle)
    assert losses("net", "--data", "data.npz", *options.split()) == expected
    cli("export", "net", "-o", "w.safetensors")
    exported = safetensors.torch.load_file("w.safetensors")
    torch.testing.assert_close(exported, dict(model.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("entry", "flags"),
    [("build", "--lr 0.02 --precision fp16"), ("Noisy", "--optimizer sgd --momentum 0.9")],
)
def test_a_resumed_run_equals_an_unbroken_one(entry, flags):
    model, data = f"net.py:{entry}", ("net", "--data", "data.npz", "--batch-size", 8)
    create("--seed", 1, *flags.split(), model=model)
    unbroken = train(*data, "--epochs", 4)
    cli("export", "net", "-o", "unbroken")

    create("--seed", 1, *flags.split(), model=model)
    steps = train(*data, "--steps", 10)
    cli("predict", *data, "-o", "preds.npy")
    saved = cli("export", "net", "--optimizer-state").stdout.strip()
    cli("destroy", "net")
    create("--weights", saved, model=model)
    steps += train(*data, "--epochs", 3)
    cli("export", "net", "-o", "resumed")

    def essence(run):
        return [(each["step"], each["epoch"], each["loss"], each["epoch_loss"]) for each in run]

    assert essence(steps) == essence(unbroken)
    assert Path("resumed").read_bytes() == Path("unbroken").read_bytes()


def test_a_last_batch_of_one_can_be_dropped():
    create()
    data = "net", "--data", "data.npz", "--batch-size", 49
    assert "--drop-last" in cli("train", *data, check=False).stderr
    steps = train(*data, "--drop-last", "--epochs", 2)
    assert [(each["step"], each["epoch"]) for each in steps] == [(2, 2), (3, 3)]
    refused = cli("train", *data[:-1], 51, "--drop-last", check=False)
    assert "fewer than one whole batch" in refused.stderr


def test_files_work_as_people_save_them():
    def run(*flags, model="net.py"):
        create("--seed", 0, model=model)
        return losses("net", "--steps", 3, *flags)

    expected = run("--data", "data.npz")
    np.savez_compressed("my data.npz", x=np.asfortranarray(X, np.float64), y=Y.astype(np.int32))
    np.savez("named.npz", pixels=X.astype(np.uint8), label=Y[:, None], notes=np.array([{}]))
    np.save("x.npy", np.asfortranarray(X.astype(">f8")))
    np.save("y.npy", Y.astype(np.float32))
    tensors = {"x": torch.tensor(X).bfloat16(), "y": torch.tensor(Y).byte()}
    safetensors.torch.save_file(tensors, "misnamed.npz")
    Path("a: b").mkdir()
    Path("a: b/neighbour.py").write_text(SOURCE)
    Path("a: b/my net.py").write_bytes(b"\xef\xbb\xbfimport os\r\nfrom neighbour import build\r\n")

    assert run("--data", "my data.npz", model="a: b/my net.py:build") == expected
    assert run("--data", "named.npz", "--inputs", "pixels", "--targets", "label") == expected
    assert run("--data", "x.npy", "--targets-from", "y.npy") == expected
    assert run("--data", "misnamed.npz") == expected


def test_weights_from_the_safetensors_library_predict_as_they_do_locally():
    model = runpy.run_path("net.py")["tokens"]().eval()
    safetensors.torch.save_file(model.state_dict(), "w.safetensors")
    np.save("x.npy", X.astype(np.uint16))
    create("--weights", "w.safetensors", model="net.py:tokens")
    cli("predict", "net", "--data", "x.npy", "--batch-size", 49, "-o", "preds.npy")
    expected = model(torch.tensor(X).long()).detach()
    torch.testing.assert_close(torch.tensor(np.load("preds.npy")), expected)


ODD = """\
from torch import nn

def tied():
    first, second = nn.Linear(6, 6), nn.Linear(6, 6)
    second.weight = first.weight
    print("built")
    return nn.Sequential(first, second, nn.LazyLinear(3))
"""


def test_tied_and_lazy_layers_load_train_and_print():
    Path("odd.py").write_text(ODD)
    create("--seed", 0, model="odd.py:tied")
    assert len(train("net", "--data", "data.npz")) == 2
    assert cli("logs", "net").stdout == "built\n"
    cli("export", "net", "-o", "whole")
    expected = report("evaluate", "net", "--data", "data.npz")
    weights = safetensors.torch.load_file("whole")
    del weights["1.weight"]
    safetensors.torch.save_file(weights, "deduplicated")
    create("--weights", "deduplicated", model="odd.py:tied")
    assert report("evaluate", "net", "--data", "data.npz") == expected


def test_a_session_at_the_command_line():
    gpud = Transcript("session")
    data = gpud("put", "data.npz")
    gpud("handles")
    gpud("create", "net", "--model", "net.py:build", "--seed", 0)
    gpud("create", "net", "--model", "net.py:build")
    gpud("train", "net", "--data", data, "--epochs", 2, "--valid", "data.npz")
    gpud("train", "net", "--data", data, "--steps", 1)
    gpud("evaluate", "net", "--data", data)
    gpud("predict", "net", "--data", data, "-o", "preds.npy")
    gpud("predict", "net", "--data", data, "-o", "preds.npy", "--json")
    gpud("export", "net", "-o", "weights.safetensors")
    gpud("destroy", "net")
    gpud("train", "net", "--data", data)
    gpud("get", data, "-o", "copy.npz")
    gpud("rm", data, "h-0123456789")
    gpud("rm", data)
    gpud("get", data, "-o", "copy.npz")
    gpud("handles")
    gpud.check()
    assert Path("copy.npz").read_bytes() == Path("data.npz").read_bytes()


def test_bad_data_is_named_and_changes_nothing():
    whole, holed = Path("data.npz").read_bytes(), X.copy()
    holed[3, 1] = np.nan
    np.save("x.npy", X)
    safetensors.numpy.save_file({"x": X, "y": Y}, "whole.safetensors")
    torch.save({"x": torch.tensor(X)}, "saved.pt")
    for name, content in {
        "cut.npz": whole[:900],
        "flipped.npz": whole[:500] + b"\xff" * 8 + whole[508:],
        "cut.npy": Path("x.npy").read_bytes()[:-4],
        "cut.safetensors": Path("whole.safetensors").read_bytes()[:-4],
        "empty.npz": b"",
        "table.csv": b"x,y\n1,2\n",
        "data.pkl": pickle.dumps(X),
    }.items():
        Path(name).write_bytes(content)
    arrays = {
        "unnamed": {"images": X, "labels": Y},
        "short": {"x": X, "y": Y[:-1]},
        "narrow": {"x": X[:, :5], "y": Y},
        "wide": {"x": X, "y": X[:, :2]},
        "none": {"x": X[:0], "y": Y[:0]},
        "high": {"x": X, "y": np.r_[Y[:-1], 3]},
        "negative": {"x": X, "y": np.r_[-1, Y[1:]]},
        "fraction": {"x": X, "y": np.r_[0.5, Y[1:]]},
        "words": {"x": X, "y": Y.astype(str)},
        "objects": {"x": X.astype(object), "y": Y},
        "holed": {"x": holed, "y": Y},
    }
    create("--seed", 0)
    cli("export", "net", "--optimizer-state", "-o", "before")
    kept, run = cli("put", "data.npz").stdout.strip(), Transcript("bad_data")
    names = "cut.npz flipped.npz cut.npy cut.safetensors empty.npz table.csv data.pkl saved.pt"
    for name in [*names.split(), "x.npy", "missing.npz", "."]:
        run("train", "net", "--data", name)
    with gpud.share(X) as shared:
        run("train", "net", "--data", shared.id)
    run("train", "net", "--data", kept, "--valid", "cut.npz")
    run("train", "net", "--data", kept, "--epochs", 0)
    run("train", "net", "--data", kept, "--batch-size", 0)
    run("predict", "net", "--data", kept, "-o", "nowhere/preds.npy")
    run("predict", "net", "--data", "cut.npz", "-o", "before")
    for name, content in arrays.items():
        np.savez(name, **content)
        run("train", "net", "--data", f"{name}.npz", "--no-shuffle")
    run.check()

    cli("export", "net", "--optimizer-state", "-o", "after")
    before, after = map(safetensors.torch.load_file, ("before", "after"))
    # The step that met the NaN drew its dropout.
    del before["gpud.random.torch"], after["gpud.random.torch"]
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert [each["id"] for each in report("handles")] == [kept]
    assert train("net", "--data", kept)[0]["step"] == 1


def test_bad_models_are_named_and_leave_other_learners_alone():
    Path("syntax.py").write_text("import torch\ndef build(:\n")
    Path("raises.py").write_text("def build():\n    return 1 / 0\n")
    Path("exits.py").write_text("import sys\nsys.exit('usage: exits.py DATA')\n")
    Path("other.py").write_text("def build():\n    return 'a model'\n")
    other, run = create(name="other"), Transcript("bad_models")
    cli("export", "other", "--optimizer-state", "-o", "saved")
    Path("cut").write_bytes(Path("saved").read_bytes()[:100])
    for flags in (
        *(f"{name}.py" for name in ("syntax", "raises", "exits", "other", "missing")),
        "net.py:biuld",
        "net.py --loss hinge",
        "net.py --lr -1",
        "net.py --lr nan",
        "net.py --momentum 0.9",
        "net.py --python /no/python",
        "net.py --weights data.npz",
        "net.py --weights cut",
        "net.py:one --weights saved",
        "net.py --weights saved --optimizer sgd",
    ):
        run("create", "net", "--model", *flags.split())
    assert [each["id"] for each in status()["learners"]] == [other["id"]]
    for entry, *flags in (
        ["one"],
        ["one", "--loss", "bce"],
        ["one", "--loss", "unreduced"],
        ["build", "--loss", "mse"],
        ["one", "--loss", "mse", "--optimizer", "sgd", "--lr", 10],
    ):
        run("create", "net", "--model", f"net.py:{entry}", "--replace", "--seed", 0, *flags)
        run("train", "net", "--data", "data.npz", "--steps", 99, "--batch-size", 2)
    run.check()
    assert len(train("other", "--data", "data.npz")) == 2


def test_an_interpreter_that_lacks_gpud_or_torch_is_named(monkeypatch):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "bare"], check=True)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    done = cli("create", "net", "--model", "net.py", "--python", "bare/bin/python", check=False)
    assert "No module named 'gpud'" in done.stderr
    assert "gpud is installed for that interpreter" in done.stderr

    Path("some").mkdir()
    for package in (gpud, cloudpickle):
        Path("some", package.__name__).symlink_to(package.__path__[0])
    monkeypatch.setenv("PYTHONPATH", os.path.abspath("some"))
    done = cli("create", "net", "--model", "net.py", "--python", "bare/bin/python", check=False)
    assert "bare/bin/python cannot import torch" in done.stderr


def test_failures_have_their_own_codes_and_only_a_death_ends_the_learner(api):
    learner, data = api.create("net.py", entry="Picky"), api.put("data.npz")
    with api.fails("INVALID_ARGUMENT", "in forward: raise ValueError") as caught:
        list(api.train(learner, data, batch_size=11))
    assert b"hint" in dict(caught.value.trailing_metadata())["grpc-status-details-bin"]
    with gpud.learner(dict, name="neighbour"), api.fails("RESOURCE_EXHAUSTED", "out of") as caught:
        list(api.train(learner, data, batch_size=9))
    assert "also on cpu: " in caught.value.details()
    with api.fails("NOT_FOUND", "no handle"):
        list(api.train(learner, "h-0"))
    assert [each.step for each in api.train(learner, data)] == [1, 2]
    with api.fails("ABORTED", "exited with code 3"):
        list(api.train(learner, data, batch_size=7))
    with api.fails("FAILED_PRECONDITION", "has ended"):
        list(api.train(learner, data))
    with api.fails("FAILED_PRECONDITION", "not made from a model's source"):
        list(api.train(gpud.info(plain := gpud.learner(dict)).id, data))
    plain.destroy()


def test_cancelling_stops_at_a_step_and_a_destroy_ends_the_call(api):
    learner, data = api.create("net.py", seed=3), api.put("data.npz")
    call = api.train(learner, data, steps=10**9)
    next(call)
    call.cancel()
    resumed = list(api.train(learner, data, steps=5))
    assert resumed[0].step > 1
    unbroken = list(api.train(api.create("net.py", seed=3), data, steps=resumed[-1].step))
    assert [each.loss for each in resumed] == [each.loss for each in unbroken[-5:]]

    call = api.train(learner, data, steps=10**9)
    next(call)
    api.stub.DestroyLearner(api.pb.LearnerRequest(learner=learner))
    with api.fails("ABORTED", "it was destroyed"):
        list(call)


def test_a_reader_that_reads_nothing_does_not_stall_training():
    create("--optimizer", "sgd", "--loss", "mse", "--lr", 0, model="net.py:one")
    command = [GPUD, "train", "net", "--data", "data.npz", "--steps", "6000", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as reader:
        reader.stdout.readline()
        reader.send_signal(signal.SIGSTOP)
        try:
            # This call waits for the first.
            assert train("net", "--data", "data.npz", "--steps", 1)[0]["step"] == 6001
        finally:
            reader.send_signal(signal.SIGCONT)
        assert json.loads(reader.stdout.readlines()[-1])["step"] == 6000


def test_a_terminal_shows_a_bar_and_ctrl_c_keeps_the_learner():
    create()
    with Terminal("train", "net", "--data", "data.npz", "--steps", 10**9) as terminal:
        terminal.expect(r"░+ \d+/1000000000 epoch \d+, loss")
        terminal.type("\x03")
        assert terminal.finish() == -signal.SIGINT
    assert train("net", "--data", "data.npz", "--steps", 1)[0]["step"] > 1


def test_a_kept_handle_outlasts_the_crash_of_a_learner_that_has_trained_on_it():
    create("--seed", 0)
    data = cli("put", "data.npz").stdout.strip()
    first = losses("net", "--data", data)
    os.kill(status()["learners"][0]["pid"], signal.SIGKILL)
    eventually(lambda: not status()["learners"])
    create("--seed", 0)
    assert losses("net", "--data", data) == first


def test_what_the_cli_and_a_detached_session_hold_survives_the_daemon(api, daemon):
    create("--seed", 0)
    data = cli("put", "data.npz").stdout.strip()
    detached = api.stub.OpenSession(api.pb.OpenSessionRequest(tie="TIE_DETACHED")).id
    theirs = api.put("data.npz", detached)
    train("net", "--data", data)
    daemon.process.kill()
    daemon.process.wait()
    daemon.start()
    assert train("net", "--data", data, "--valid", theirs)[0]["step"] == 3
    api.grpc.channel_ready_future(api.channel).result(60)
    api.stub.CloseSession(api.pb.CloseSessionRequest(session=detached), wait_for_ready=True)
    assert [each["id"] for each in report("handles")] == [data]
