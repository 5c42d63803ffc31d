"""Runs the examples of docs/training.md as they are written there, and the same as plain loops.

As a script, it runs the loops on the device that it is given and saves their weights.
"""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
#: Less data and fewer epochs than in the manual.
SMALLER = {"digits 600": "digits 60", "--epochs 6": "--epochs 2"}


def run_commands(name, folder):
    """Returns what they print. Afterwards `name`.pt has the weights, from before the destroy."""
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/training.md").read_text(), re.S)
    script = blocks[["images", "text"].index(name)]
    for old, new in SMALLER.items():
        script = script.replace(old, new)
    script = re.sub(r"gpud destroy (\w+)", rf"gpud export \1 -o {name}.pt\n\g<0>", script)
    shutil.copytree(ROOT / "examples" / name, folder / name)
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    options = {"cwd": folder / name, "env": env, "text": True, "timeout": 280}
    done = subprocess.run(["sh", "-ec", script], capture_output=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def images(folder, device):
    import timm
    import torch

    torch.manual_seed(0)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10).to(device)
    examples = runpy.run_path(folder / "data.py")["train"](folder / "digits", 32)
    loader = torch.utils.data.DataLoader(examples, 32, shuffle=True, num_workers=2)
    optimizer = torch.optim.AdamW(model.parameters(), 0.002)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.002, 2 * len(loader))
    for _ in range(2):
        for x, y in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x.to(device)), y.to(device)).backward()
            optimizer.step()
            scheduler.step()
    return model


def text(folder, device):
    import torch
    from transformers import AutoModelForSequenceClassification, get_cosine_schedule_with_warmup

    data = runpy.run_path(folder / "data.py")
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(data["NAME"], num_labels=2)
    model.to(device).train()
    loader = data["train"]()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    scheduler = get_cosine_schedule_with_warmup(optimizer, 2, 2 * ((len(loader) + 1) // 2))
    for _ in range(2):
        for number, batch in enumerate(loader, 1):
            (model(**{key: each.to(device) for key, each in batch.items()}).loss / 2).backward()
            if number % 2 == 0 or number == len(loader):
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
    return model


def compare(folder, device, tolerance=0.0):
    """Raises unless both examples' weights are those of their loops."""
    import torch

    for loop in (images, text):
        own = folder / loop.__name__
        expected = {name: each.cpu() for name, each in loop(own, device).state_dict().items()}
        found = torch.load(own / f"{loop.__name__}.pt", weights_only=True)
        torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)


if __name__ == "__main__":
    compare(Path(sys.argv[1]), sys.argv[2], float(sys.argv[3]))
