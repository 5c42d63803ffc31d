"""Runs the examples of docs/training.md as they are written there, and the same as plain loops.

As a script, it compares a learner's weights with its loop's.
"""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
#: Less data and fewer epochs than in the manual.
SMALLER = {"digits 600": "digits 60", "--epochs 6": "--epochs 2"}


def run_commands(name, folder, device, tolerance=0):
    """Returns what they print. Raises unless the learner ends with the weights of its loop."""
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/training.md").read_text(), re.S)
    script = blocks[["images", "text"].index(name)]
    for old, new in SMALLER.items():
        script = script.replace(old, new)
    check = shlex.join([sys.executable, __file__, name, device, str(tolerance)])
    script, count = re.subn(
        r"gpud destroy (\w+)", rf"gpud export \1 -o found.pt\n{check} \1\n\g<0>", script
    )
    assert count == 1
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


def compare(name, folder, device, tolerance):
    import torch

    model = {"images": images, "text": text}[name](folder, device)
    expected = {key: each.cpu() for key, each in model.state_dict().items()}
    found = torch.load(folder / "found.pt", weights_only=True)
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)


if __name__ == "__main__":
    import gpud

    name, device, tolerance, learner = sys.argv[1:]
    folder = Path.cwd()
    # The loop makes a model of its own, in the process that has spent 10 s on the imports already.
    gpud.apply(gpud.attach(learner), lambda _: compare(name, folder, device, float(tolerance)))
