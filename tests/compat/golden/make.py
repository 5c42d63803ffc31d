"""Writes the golden files with the last release: `make released`, then run this file.

It replaces those that are here, so run it only to add to what that release is known to write.
"""

import contextlib
import lzma
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path += [str(HERE.parent), *(str(HERE.parents[1] / each) for each in ("support", "sim"))]

import stored  # noqa: E402
import typed  # noqa: E402
from release import Installation  # noqa: E402
from simulator import TorchGpus  # noqa: E402

PARK_TRAINER = """
learn = gpud.learner(Trainer, "{device}", name="trainer-{device}", keep=True, seed=1)
learn.train(3)
learn.purge()
"""


def park_trainer(release, device):
    release.script((HERE.parent / "trainer.py").read_text(), PARK_TRAINER.format(device=device))


def on_cpu(release):
    def run(recipe, **env):
        release.script((HERE / f"recipes/{recipe}.py").read_text(), **env)

    run("values", PYTHONPATH=str(HERE.parent))
    run("tensors")
    for recipe in ("objects", "fastai_loaders", "notebook"):
        run(recipe, GPUD_PRELOAD="")
    park_trainer(release, "cpu")
    typed.write_files(release.folder)
    for loss in typed.LOSSES:
        typed.create(release.cli, f"typed-{loss}", loss)
        typed.train(release.cli, f"typed-{loss}")
        release.cli("park", f"typed-{loss}")


def forget_machine(index):
    stored.set_import_path(index, [])
    index["surroundings"] |= {"cwd": "/", "files": {}}
    index["surroundings"]["changes"]["process"]["argv"] = ["-c"]


def write_files(make, folder, env=None):
    folder.mkdir()
    with contextlib.closing(Installation(folder, env)) as release:
        release.start_daemon()
        make(release)
        release.end_daemon()
        files = {each.name: each.read_bytes() for each in folder.glob("value-*")}
        for name, snapshot in stored.take_snapshots(release.socket).items():
            files[f"snapshot-{name}"] = stored.edit_index(snapshot, forget_machine)
    for name, data in files.items():
        # A library's function that goes by value names its file, for tracebacks only.
        data = data.replace(bytes(folder), b"/".ljust(len(bytes(folder)), b"_"))
        for path in (folder.parent, HERE.parents[2], sys.prefix, sys.base_prefix, Path.home()):
            at = data.find(f"{path}/".encode())
            assert at < 0, f"{name} holds a path of this machine: {data[at : at + 200]}"
        (HERE / f"{name}.xz").write_bytes(lzma.compress(data))


if __name__ == "__main__":
    assert sys.version_info[:2] == stored.PYTHON, stored.OTHER_PYTHON
    with tempfile.TemporaryDirectory(prefix="gpud-") as scratch:
        write_files(on_cpu, Path(scratch, "cpu"))
        gpus = TorchGpus(Path(scratch, "gpus")).env | {"CUDA_VISIBLE_DEVICES": "0"}
        write_files(lambda release: park_trainer(release, "cuda"), Path(scratch, "cuda"), gpus)
