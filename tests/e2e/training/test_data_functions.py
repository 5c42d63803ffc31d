"""Data from a function, models as they are, and recipes: each gives what a plain loop gives."""

# ruff: noqa: F401, F811  (fixtures are imported by name)

import math
import os
import random
import signal
import subprocess
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import typed_sources as sources
from support import GPUD, cli, eventually, status
from torch.nn import functional
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset
from training import api, daemon, losses, module_daemon, report, stubs, train

SOURCE = sources.__file__
SLOW = pytest.mark.slow


def create(entry="build", *flags):
    return report("create", "net", "--model", f"{SOURCE}:{entry}", "--seed", 3, "--replace", *flags)


def data(words):
    entry, *flags = words.split()
    return "net", "--data", f"{SOURCE}:{entry}", "--batch-size", 4, *flags


def weights():
    cli("export", "net", "-o", "weights.pt")
    return torch.load("weights.pt", weights_only=True)


def refusal(*args):
    done = cli(*args, check=False)
    assert done.returncode == 1, done.stdout
    return done.stderr


def assert_same(found, model):
    torch.testing.assert_close(found, dict(model.state_dict()), rtol=0, atol=0)


def usual_loss(model, batch):
    return functional.cross_entropy(model(batch[0]), batch[1])


def plain_loop(make_data, epochs, build=sources.build, loss=usual_loss, workers=0, **recipe):
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(3)
    model, loader = build(), make_data()
    if not isinstance(loader, DataLoader):
        shuffle = not isinstance(loader, IterableDataset)
        loader = DataLoader(loader, 4, shuffle, num_workers=workers)
    optimizer = recipe.get("optimizer", torch.optim.Adam)(model.parameters())
    scheduler = recipe.get("scheduler", lambda _: None)(optimizer)
    accumulate = recipe.get("accumulate", 1)

    def step():
        if "clip" in recipe:
            torch.nn.utils.clip_grad_norm_(model.parameters(), recipe["clip"])
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()

    for _ in range(epochs):
        for number, batch in enumerate(loader, 1):
            (loss(model, batch) / accumulate).backward()
            if number % accumulate == 0:
                step()
        if number % accumulate:
            step()
    return model


def warm_cosine(optimizer):
    """Nine steps, as transformers computes them."""

    def share(step):
        return step / 2 if step < 2 else 0.5 * (1 + math.cos(math.pi * ((step - 2) / 7)))

    return lr_scheduler.LambdaLR(optimizer, share)


#: Each has three steps in an epoch, of two batches each.
DATA = {
    "split": (sources.split, 0),
    "Augmented --workers 2": (sources.Augmented, 2),
    "loader": (sources.loader, 0),
    "Stream": (sources.Stream, 0),
    "Stream --workers 2": (sources.Stream, 2),
    "loader --data-arg persistent=true --data-arg augmented=false": (
        lambda: sources.loader(True, False),
        0,
    ),
}
IN_CI = "split", "Augmented --workers 2", "Stream"


@pytest.mark.parametrize(
    "words", [pytest.param(words, marks=[SLOW] * (words not in IN_CI)) for words in DATA]
)
def test_a_run_that_is_stopped_and_restored_equals_a_plain_loop(words):
    make, workers = DATA[words]
    expected = plain_loop(make, 3, workers=workers, scheduler=warm_cosine, accumulate=2, clip=0.5)
    run = *data(words), "--accumulate", 2, "--clip", 0.5
    schedule = "--schedule", "cosine", "--warmup", 2, "--schedule-steps", 9
    create()
    valid = "--valid", f"{SOURCE}:split", "--valid-arg", "part=1"
    steps = train(*run, *schedule, "--steps", 3, *valid)
    steps += train(*run, "--steps", 2, "--checkpoint", "last.pt")
    create("build", "--weights", "last.pt")
    steps += train(*run, "--epochs", 2, "--checkpoint", "last.pt", "--checkpoint-every", 2)
    assert_same(weights(), expected)
    assert [each["step"] for each in steps if each["epoch_loss"]] == [3, 6, 9]
    assert [each["step"] for each in steps if each["wrote_checkpoint"]] == [5, 6, 8, 9]
    assert [each["lr"] for each in steps[:3]] == [0, 0.0005, 0.001]


def test_a_cancelled_schedule_is_finished_by_the_same_request_after_a_parking(api):
    expected = plain_loop(
        sources.split,
        30,
        optimizer=lambda parameters: torch.optim.SGD(parameters, 0.001),
        scheduler=lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.001, 150),
    )
    pid = create("build", "--optimizer", "sgd")["pid"]
    # The data waits in its second epoch until the call has been cancelled.
    os.mkfifo("gate")
    Path("gated.py").write_text(
        "from typed_sources import *\nloaded, own = itertools.count(), Augmented.__getitem__\n"
        "def wait(self, row):\n"
        "    if next(loaded) == 27 and Path('gate').exists(): Path('gate').read_text()\n"
        "    return own(self, row)\n"
        "Augmented.__getitem__ = wait\n"
    )
    function = {"entry": "split", "import_path": [os.path.dirname(SOURCE)]}
    request = api.pb.TrainRequest(
        learner="net",
        data={"handle": api.put("gated.py"), "function": function},
        epochs=30,
        batch_size=4,
        recipe={"schedule": "SCHEDULE_ONE_CYCLE"},
    )
    call = api.stub.Train(request)
    with open("gate", "w"):
        call.cancel()
        api.stub.GetLearner(api.pb.LearnerRequest(learner="net"))
        os.remove("gate")
    cli("park", "net")
    assert "steps left, and this call would take" in refusal("train", *data("split --epochs 31"))
    assert "asks for another" in refusal("train", *data("split --schedule cosine"))
    # A parking has not kept the source's module.
    assert report("evaluate", *data("pairs --metric worst"))["metrics"]["worst"] > 1
    steps = list(api.stub.Train(request))
    assert (steps[0].step > 6, steps[-1].step) == (True, 150)
    assert_same(weights(), expected)
    assert not psutil.pid_exists(pid)


@SLOW
def test_detached_training_goes_on_exactly_from_a_checkpoint_of_the_whole_learner():
    expected = plain_loop(sources.split, 3, scheduler=warm_cosine, accumulate=2)
    run = *data("split --accumulate 2"), "--detach"
    create()
    cli("train", *run, "--schedule", "cosine", "--warmup", 2, "--schedule-steps", 9, "--steps", 4)
    cli("wait", "net")
    cli("checkpoint", "net", "net.gpud")
    cli("destroy", "net")
    cli("restore", "net.gpud")
    for steps in (1, 4):
        cli("train", *run, "--steps", steps)
    cli("wait", "net")
    assert_same(weights(), expected)


@SLOW
def test_a_learner_that_recovers_from_a_crash_goes_on_exactly():
    def snapshot():
        return status()["learners"][0]["recovery"]["snapshot_time"]

    # No snapshot could hold the generator.
    Path("data.py").write_text("from typed_sources import *\nbegun = generator()\nnext(begun)\n")
    Path("typed_sources.py").symlink_to(SOURCE)
    pid, first = create("build", "--recover=0s")["pid"], snapshot()
    run = "net", "--data", "data.py:Augmented", "--batch-size", "4", "--workers", "1"
    with subprocess.Popen([GPUD, "train", *run, "--epochs", "1000000"]):
        eventually(lambda: snapshot() != first)
        os.kill(pid, signal.SIGKILL)
    steps = train(*run)
    assert steps[0]["step"] > 1
    assert_same(weights(), plain_loop(sources.Augmented, steps[-1]["epoch"], workers=1))


def test_data_that_cannot_go_on_exactly_is_refused_and_changes_nothing():
    persistent = data("loader --data-arg persistent=true")
    for before, after in (
        ((*data("Counting"), "--epochs", 1), data("Counting")),
        ((*persistent, "--steps", 7), persistent),
        (data("Augmented --steps 2"), data("Augmented --workers 1")),
        (data("Unseeded --steps 2"), data("Unseeded")),
    ):
        create()
        last = train(*before)[-1]
        cli("export", "net", "--optimizer-state", "-o", "before")
        assert "cannot go on exactly" in refusal("train", *after)
        cli("export", "net", "--optimizer-state", "-o", "after")
        assert Path("before").read_bytes() == Path("after").read_bytes()
        assert train(*after, "--restart")[0]["epoch"] == last["epoch"] + 1
    # Between epochs, data that never repeats itself has no place to lose. Other data has none.
    assert train(*data("Unseeded --steps 1"))[0]["epoch"] == 3
    assert train(*data("pairs --steps 1"))[0]["epoch"] == 4


def own_loss(model, batch):
    return sources.smoothed(torch.nn.Linear.forward(model, batch[0]), batch[-1])


def masked(loss):
    return lambda model, batch: loss(
        torch.nn.Linear.forward(model, batch[0] * (batch[0] > 0)), batch[1]
    )


def built_in(model, batch):
    return functional.cross_entropy(torch.nn.Linear.forward(model, batch[0]), batch[1])


@pytest.mark.parametrize(
    ("model", "entry", "loss"),
    [
        ("Masked", "dicts", masked(sources.smoothed)),
        ("Masked", "triples", masked(sources.smoothed)),
        ("Masked --loss cross-entropy", "dicts", masked(functional.cross_entropy)),
        ("Pair", "doubles", own_loss),
        ("LossAlone", "pairs", own_loss),
        ("LogitsAlone", "images", built_in),
        ("WholeDict", "dicts", masked(functional.cross_entropy)),
    ],
)
def test_models_take_batches_as_they_are(model, entry, loss):
    create(*model.split())
    cli("train", *data(entry))
    assert_same(weights(), plain_loop(sources.pairs, 1, sources.Masked, loss))


def test_a_models_own_loss_and_its_logits_work_with_arrays_too():
    np.savez("data.npz", x=sources.X.double(), y=sources.Y.int())
    for entry, loss in (("Masked", own_loss), ("LogitsAlone", built_in)):
        create(entry)
        cli("train", "net", "--data", "data.npz", "--batch-size", 4, "--no-shuffle")
        model = plain_loop(lambda: DataLoader(sources.pairs(), 4), 1, sources.Masked, loss)
        assert_same(weights(), model)
        logits = torch.nn.Linear.forward(model, sources.X).detach()
        accuracy = report("evaluate", "net", "--data", "data.npz")["accuracy"]
        assert accuracy == (logits.argmax(1) == sources.Y).sum().item() / 22
        cli("predict", "net", "--data", "data.npz", "-o", "out.npy")
        np.testing.assert_allclose(np.load("out.npy"), logits, atol=1e-6)
    create("ForClassification")
    assert "the label 2, which is out of range" in refusal("train", *data("dicts"))
    assert "--inputs 1" in refusal("predict", *data("triples"))
    cli("predict", *data("triples --inputs 2"), "-o", "out.npy")


def test_arrays_go_on_exactly_with_a_recipe_and_frozen_parts_stay_frozen():
    def scheduler(optimizer):
        return lr_scheduler.LambdaLR(optimizer, lambda step: (6 - step) / 6)

    np.savez("data.npz", x=sources.X, y=sources.Y)
    # A generator of its own leaves dropout's draws as they are for arrays.
    loader = DataLoader(sources.pairs(), 4, generator=torch.Generator())
    recipe = {"optimizer": torch.optim.AdamW, "scheduler": scheduler, "accumulate": 2}
    expected = plain_loop(lambda: loader, 2, lambda: sources.build(5, 0.5, True), **recipe)
    args = "--arg width=5 --arg dropout=.5 --arg frozen=True --optimizer adamw"
    create("build", *args.split())
    first = weights()["0.weight"]
    run = "net", "--data", "data.npz", "--batch-size", 4, "--no-shuffle", "--accumulate", 2
    schedule = "--schedule", "linear", "--schedule-steps", 6
    cli("train", *run, *schedule, "--steps", 4, "--checkpoint", "last")
    create("build", "--weights", "last")
    assert len(train(*run, *schedule, "--steps", 4)) == 2
    assert_same(weights(), expected)
    assert first.equal(expected[0].weight)


def test_the_best_weights_are_kept_across_commands():
    create("build", "--lr", 0.3)
    run = *data("pairs --metric worst --best best.pt --best-by min:worst"), "--valid"
    steps = train(*run, f"{SOURCE}:pairs", "--epochs", 4, "--checkpoint", "last.pt")
    create("build", "--weights", "last.pt", "--lr", 5)
    steps += train(*run, f"{SOURCE}:pairs", "--epochs", 2)
    ends = [each for each in steps if each["validation"]]
    scores = [each["validation"]["metrics"]["worst"] for each in ends]
    records = [score < min(scores[:at], default=math.inf) for at, score in enumerate(scores)]
    assert [each["wrote_best"] for each in ends] == records
    assert not records[4]
    model = sources.build().eval()
    model.load_state_dict(torch.load("best.pt", weights_only=True))
    assert sources.worst(model(sources.X), sources.Y).item() == pytest.approx(min(scores))


@SLOW
@pytest.mark.parametrize("best", ["best.pt", "best.npz", "best.safetensors"])
def test_the_best_weights_are_compared_on_the_present_validation_data(best):
    def wrote_best(labels, comment=""):
        text = f"from typed_sources import *\ndef valid(): return list(zip(X, {labels}))\n"
        Path("valid.py").write_text(text + comment)
        Path("train.py").write_text(text.replace(labels, "Y * 0"))
        run = "--data", "train.py:valid", "--valid", "valid.py:valid", "--best", best
        return train("net", *run, "--batch-size", 22, "--steps", 5)[-1]["wrote_best"]

    Path("typed_sources.py").write_text(Path(SOURCE).read_text())
    create("build", "--lr", 0.02)
    # Training gets better at class 0, and so worse at class 1.
    assert wrote_best("Y * 0")
    kept = Path(best).read_bytes()
    assert not wrote_best("Y * 0 + 1") and not wrote_best("Y * 0 + 1", "# An edit")
    assert Path(best).read_bytes() == kept
    with_comparisons = weights()

    os.remove(best)
    create("build", "--lr", 0.02)
    for _ in range(3):
        assert wrote_best("Y * 0")
        os.remove(best)
    torch.testing.assert_close(weights(), with_comparisons, rtol=0, atol=0)


@SLOW
def test_a_good_score_on_easier_data_does_not_keep_worse_weights():
    for name, labels in {"a": "[0] * 22", "b": "[0] * 18 + [1] * 4"}.items():
        text = f"import torch\ndef valid(): return [(torch.ones(6), y) for y in {labels}]"
        Path(f"{name}.py").write_text(text)
    Path("model.py").write_text("import torch\ndef build(): return torch.nn.Linear(6, 2)")
    report("create", "net", "--model", "model.py:build", "--seed", 3, "--lr", 0.05, "--replace")
    for file in ("a.py:valid", "b.py:valid"):
        run = "--data", file, "--valid", file, "--best", "best.pt", "--batch-size", 22
        assert any(each["wrote_best"] for each in train("net", *run, "--epochs", 20))


def test_predictions_keep_the_datas_order():
    create()
    model = sources.build().eval()
    model.load_state_dict(weights())
    for words in ("shuffled", "pairs --workers 2", "InOrder --workers 2"):
        cli("predict", *data(words), "-o", "out.npy")
        np.testing.assert_allclose(np.load("out.npy"), model(sources.X).detach(), atol=1e-6)
    assert "may not keep the data's order" in refusal("predict", *data("sampled")[:3])


@pytest.mark.parametrize(
    ("fault", "flags", "text"),
    [
        ("raise", "", 'in __getitem__: raise KeyError(f"no row {row}")'),
        ("raise", "--workers 1", "KeyError: 'no row 13'\n  typed_sources.py, line"),
        ("inf", "", "the loss is not finite (nan) at step 4: batch[0] of Faulty() in"),
        ("label", "", "has 8 in row 1, which is out of range"),
    ],
)
def test_bad_examples_are_shown_and_the_learner_goes_on_once_they_are_mended(fault, flags, text):
    pid = create()["pid"]
    run = data(f"Faulty --data-arg fault={fault} --no-shuffle {flags}")
    Path(fault).touch()
    assert text in refusal("train", *run)
    assert psutil.Process(pid).children() == []
    os.remove(fault)
    assert [each["step"] for each in train(*run)] == [4, 5, 6]
    assert_same(weights(), plain_loop(lambda: DataLoader(sources.pairs(), 4), 1))


def test_a_model_that_changes_its_batches_goes_on_exactly_after_a_bad_one():
    create("InPlace")
    Path("raise").touch()
    assert "no row 13" in refusal("train", *data("Faulty --data-arg fault=raise"))
    os.remove("raise")
    assert train(*data("Faulty --data-arg fault=raise"))[0]["step"] > 1
    assert_same(weights(), plain_loop(sources.pairs, 1, sources.InPlace))


def test_weights_with_a_nan_never_replace_a_checkpoint():
    create("Kinked")
    Path("last.pt").write_text("good")
    run = data("pairs --checkpoint last.pt --checkpoint-every 1")
    assert '"bias" has a NaN after step 1' in refusal("train", *run)
    assert Path("last.pt").read_text() == "good"


@SLOW
def test_a_last_step_that_ruins_the_weights_fails():
    create("Kinked")
    assert '"bias" has a NaN after step 1' in refusal("train", *data("pairs --steps 1"))


def test_predictions_that_outgrow_the_learners_limit_keep_the_learner():
    create("Wide", "--device", "cpu", "--memory", "300MiB")
    text = refusal("predict", *data("Endless"), "-o", "out.npy")
    assert "do not fit in the learner's limit" in text and "predict the data in parts" in text
    assert [each["state"] for each in status()["learners"]] == ["ready"]


def test_what_is_wrong_with_a_request_is_refused_before_any_step():
    create()
    valid = f"--valid {SOURCE}:pairs"
    for words, text in {
        "generator": "yield the examples from an IterableDataset",
        "split --data-arg prat=1": 'it takes "part"',
        "loader --data-arg persistent=no": "give true or false",
        "loader --no-shuffle": "whose shuffle is not the request's",
        "Stream --data-arg shares=false --workers 2": "each worker would load the same examples",
        "Stream --schedule cosine": "the data has no length",
        "triples": "--inputs 1",
        "pairs --schedule cosine --warmup 6": "leaves nothing of a schedule of 6",
        "pairs --clip -1": "clip cannot be -1",
        "pairs --accumulate 0": "cannot be 0",
        "pairs --checkpoint nowhere/last.pt": "No such file or directory",
        "pairs --checkpoint last.npz": "cannot write a checkpoint as .npz",
        f"pairs --valid {SOURCE}:triples": "--inputs 1",
        f"pairs {valid} --metric f1": 'has no function "f1"',
        f"pairs {valid} --metric worst --best b.pt --best-by worst": '"min:worst"',
        f"pairs {valid} --best b.pt --checkpoint ./b.pt": "the same file",
    }.items():
        assert text in refusal("train", *data(words)), words
    assert os.listdir() == []
    steps = train(*data("Endless --steps 9"))
    assert (steps[0]["step"], steps[-1]["steps_total"], steps[-1]["epoch"]) == (1, 9, 1)


def test_the_source_and_its_neighbours_are_read_anew_in_the_commands_directory(monkeypatch):
    create()
    Path("code").mkdir()
    Path("code/data.py").write_text(
        "import pathlib, torch\nfrom helper import extra\n"
        "def data(file: pathlib.Path):\n"
        "    assert pathlib.Path(__file__).with_name('helper.py').exists()\n"
        "    return [(torch.ones(6), 0)] * (int(file.read_text()) + extra)\n"
    )
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    Path("2024").write_text("5")
    for extra in (1, 20):
        Path("../code/helper.py").write_text(f"extra = {extra}")
        found = report("evaluate", "net", "--data", "../code/data.py", "--data-arg", "file=2024")
        assert found["examples"] == 5 + extra


def test_the_data_sees_an_edit_of_a_file_that_the_model_has_imported_too():
    Path("code").mkdir()
    Path("code/shared.py").write_text("count = 3")
    Path("code/net.py").write_text(
        "import pathlib, shared, torch\n"
        "assert pathlib.Path(__file__).with_name('shared.py').exists()\n"
        "def build(): return torch.nn.Linear(1, 2)\n"
        "def data(): return [(torch.ones(1), 0)] * shared.count\n"
    )
    cli("create", "net", "--model", "code/net.py")
    for count in (10, 200):
        Path("code/shared.py").write_text(f"count = {count}")
        assert report("evaluate", "net", "--data", "code/net.py")["examples"] == count
        cli("park", "net")


def test_the_hint_for_a_table_loads_it():
    create()
    Path("my table.csv").write_text("a,b,c,label,d,e,f\n" + "1,2,3,0,4,5,6\n0,1,0,2,1,0,1\n")
    hint = refusal("train", "net", "--data", "my table.csv").partition("data.py:load\n")[2]
    Path("data.py").write_text("\n".join(line[2:] for line in hint.splitlines()))
    assert len(train("net", "--data", "data.py:load")) == 1


@SLOW
@pytest.mark.parametrize(("model", "entry"), [("Masked", "dicts"), ("build", "images")])
def test_a_batch_is_sized_from_the_data(model, entry):
    flags = "--model", f"{SOURCE}:{model}", "--estimate", 1000
    found = report("batch-size", *flags, "--data", f"{SOURCE}:{entry}")
    assert found["total_bytes"] > 1000 * (6 * 4 + 8)
