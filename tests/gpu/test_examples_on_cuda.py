"""What a new user runs first: the demo, the README, the command line, fastai and Lightning."""

import importlib.util
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pages
import pytest

ROOT = Path(__file__).resolve().parents[2]
#: gpud's own tolerance, in MiB.
NOISE = 32
#: No context is smaller than this, in MiB.
CONTEXT = 100
UNITS = {"MiB": 1, "GiB": 1024}


def needs(*modules):
    """Unlike importorskip, this keeps them out of the tests' own process."""
    missing = [each for each in modules if not importlib.util.find_spec(each)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}")


@pytest.fixture
def count_receipts(is_simulated, all_gpus, used_mib):
    """Checks the receipts in a finished program's output against the driver, and counts them."""
    idle = [used_mib(index) for index in range(len(all_gpus))]

    def count(output):
        after = [used_mib(index) for index in range(len(all_gpus))]
        assert after == ([0, 0] if is_simulated else pytest.approx(idle, abs=NOISE))
        verified = re.findall(r"freed ([\d.]+) (\w+) on cuda:\d in .* verified$", output, re.M)
        assert all(float(size) * UNITS[unit] > CONTEXT for size, unit in verified), output
        # In some containers the driver lists no process.
        withheld = [] if is_simulated else re.findall(r"freed .* unknown: .*the driver", output)
        return len(verified) + len(withheld)

    return count


@needs("sklearn")
def test_the_demo_trains_on_cuda(client, count_receipts):
    output = client((ROOT / "examples/cross_validation.py").read_text())
    assert re.findall(r"^fold \d, on (\w+)", output, re.M) == ["cuda"] * 5
    assert float(re.search(r"mean accuracy ([\d.]+)%", output)[1]) >= 95
    assert count_receipts(output) == 5


@needs("sklearn")
def test_the_readmes_examples_train_on_cuda(client, count_receipts, tmp_path):
    shutil.copytree(ROOT / "examples/digits", tmp_path / "examples/digits")
    output = pages.follow("README.md", tmp_path, client, skip=["Install"])
    assert re.search(r"float32\[10000, 512\] +cuda:0 .* learner\.x", output), output
    assert count_receipts(output) == 2


@needs("sklearn")
def test_the_cli_learns_digits_on_cuda(tmp_path, used_mib, count_receipts):
    def python(*args):
        return subprocess.check_output([sys.executable, *args], cwd=tmp_path, text=True)

    def cli(*args):
        return python("-m", "gpud", *args)

    numpy = pytest.importorskip("numpy")
    digits, idle = ROOT / "examples/digits", used_mib()
    python(digits / "make_data.py", ".")
    model = "--model", f"{digits}/model.py:build", "--python", sys.executable
    cli("create", "net", *model, "--lr", "0.01", "--seed", "0")
    cli("train", "net", "--data", "train.npz", "--epochs", "5", "--valid", "test.npz")
    accuracy = json.loads(cli("evaluate", "net", "--data", "test.npz", "--json"))["accuracy"]
    assert accuracy > 0.9

    cli("predict", "net", "--data", "test.npz", "-o", "out.npy")
    labels = numpy.load(tmp_path / "test.npz")["y"]
    assert (numpy.load(tmp_path / "out.npy").argmax(1) == labels).mean() == accuracy
    assert used_mib() > idle + CONTEXT
    assert count_receipts(cli("destroy", "net")) == 1


@needs("fastai")
def test_fastai_fits_and_predicts_on_cuda(client, count_receipts):
    output = client("""
        import gpud
        gpud.hide_gpus()
        from fastai.vision.all import *

        for n in range(40):
            Image.new("RGB", (8, 8), (n % 2 * 200 + n,) * 3).save(f"{n % 2}_{n}.png")
        files = sorted(get_image_files("."))
        label = lambda file: file.name[0]
        dls = ImageDataLoaders.from_path_func(".", files, label, seed=0, bs=8, num_workers=2)

        class Where(Callback):
            def after_pred(self):
                self.seen = self.x.device.type, self.pred.device.type

        def make():
            model = nn.Sequential(ConvLayer(3, 4), nn.Flatten(), nn.Linear(256, 2))
            return Learner(dls, model, metrics=accuracy, cbs=Where())

        set_seed(0)
        learn = gpud.learner(make)
        learn.fit_one_cycle(3, 0.01)
        assert learn.where.seen == ("cuda", "cuda")
        assert learn.validate()[1] == 1
        assert [learn.predict(files[n])[0] for n in (0, -1)] == ["0", "1"]
        learn.export("model.pkl")
        print(learn.destroy())
        assert load_learner("model.pkl").predict(files[-1])[0] == "1"
        assert not torch.cuda.is_initialized()
    """)
    assert count_receipts(output) == 1


@needs("lightning")
@pytest.mark.slow
def test_lightning_fits_on_cuda(client, count_receipts):
    output = client("""
        import gpud, lightning, torch

        labels = torch.arange(64) % 2
        data = torch.utils.data.TensorDataset(torch.randn(64, 4) + 4 * labels[:, None] - 2, labels)

        class Classifier(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net, self.seen = torch.nn.Linear(4, 2), set()

            def training_step(self, batch):
                loss = torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])
                self.seen.add(loss.device.type)
                return loss

            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters(), lr=0.1)

        def fit(model):
            trainer = lightning.Trainer(max_epochs=3, devices=1, logger=False)
            trainer.fit(model, torch.utils.data.DataLoader(data, batch_size=16, shuffle=True))
            return trainer.checkpoint_callback.best_model_path

        lightning.seed_everything(0)
        learn = gpud.learner(Classifier)
        checkpoint = gpud.apply(learn, fit)
        assert learn.seen == {"cuda"}
        print(learn.destroy())
        model = Classifier.load_from_checkpoint(checkpoint, map_location="cpu")
        assert (model.net(data.tensors[0]).argmax(1) == labels).float().mean() > 0.95
        assert not torch.cuda.is_initialized()
    """)
    assert count_receipts(output) == 1
