"""Follows a page of the manual as its reader does, and compares the outputs that it shows."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def blocks(page, skip=()):
    """Each block of code as its language, its text, and the output that the page shows for it."""
    for section in re.split(r"^## ", (ROOT / page).read_text(), flags=re.M):
        if section.partition("\n")[0] not in skip:
            pattern = r"^```(python|sh)\n(.*?)^```\n(?:\n```text\n(.*?)^```)?"
            yield from re.findall(pattern, section, re.M | re.S)


def follow(page, folder, run_python, skip=()):
    """Runs each block, checks its output against the page's, and returns all that was printed."""
    printed = []
    for language, code, shown in blocks(page, skip):
        if saved := re.match(r"# (\w+\.py)\n", code):
            (folder / saved[1]).write_text(code)
            continue
        printed.append(run_python(code) if language == "python" else shell(code, folder))
        assert shows(shown, printed[-1]), f"{code}\n{printed[-1]}"
    assert printed
    return "\n".join(printed)


def shows(shown, output):
    """Whether the output has the shown lines in order, whatever their figures and ids."""

    def masked(text):
        return " ".join(re.sub(r"l-\w{10}|\d[\d.]*( [KMG]?i?B\b)?", "0", text).split())

    lines = [re.escape(masked(line)) for line in shown.splitlines() if line != "…"]
    return re.search(".*".join(lines), masked(output)) is not None


def shell(code, folder):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-ec", code],
        cwd=folder,
        env=os.environ | {"PATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, code + done.stdout
    return done.stdout
