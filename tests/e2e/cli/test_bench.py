import json
import subprocess
import sys

from support import PATIENCE, ROOT


def test_the_quick_benchmark_runs_without_ray(tmp_path):
    def bench(*args):
        command = [sys.executable, ROOT / "bench/run.py", *args]
        done = subprocess.run(command, capture_output=True, text=True, timeout=2 * PATIENCE)
        assert done.returncode == 0, done.stderr
        return done.stdout

    # The rows that need no second fork server, which would import torch once more.
    rows = ["argument", "memory", "handles"]
    file = tmp_path / "figures.json"
    text = bench("--quick", "--no-ray", "--json", file, *(f"--only={row}" for row in rows))
    lines = json.loads(file.read_text())["lines"]
    assert {line["row"] for line in lines} == set(rows)
    assert all(line["label"] in text and "ray" not in line for line in lines)
    assert all(line["gpud"]["median"] > 0 for line in lines if line["unit"] != "copies")
    assert "Ray is left out: --no-ray was given" in text
    assert f"| {lines[0]['label']} |" in bench("--show", file, "--markdown")
