"""Writes cli.md and config.md from what the installed `gpud` says of itself.

`make reference` runs this. The text comes from cli/src, cli/help and systemd/config.toml.
"""

import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

from gpud._client.binary import find_binary

CLI = """\
# Command reference

This is the `--help` of each command, written here by `make reference`. Every command also takes
`--socket`, `-h` and `--help`. [The `gpud` command](../cli.md) is the introduction.
"""
CONFIG = """\
# Config reference

This is what `gpud config sample` prints, written here by `make reference`.
[Running a shared server](../admin.md#config) says where the file is and how to apply it.
"""
COMMON_FLAG = re.compile(r"(?m)^ +(--socket <PATH>|-h, --help)\s+.*\n")


def gpud(*words: str) -> str:
    # Help shows the present value of a flag's variable, so it gets none.
    return subprocess.check_output([find_binary(), *words], text=True, env={})


def commands(*words: str) -> Iterator[tuple[str, str]]:
    """The name and the help of this command, and of each one below it."""
    text = re.sub(r"(?m) +$", "", gpud(*words, "--help"))
    yield " ".join(["gpud", *words]), compact(COMMON_FLAG.sub("", text) if words else text)
    for listed in re.findall(r"(?ms)^Commands:\n(.*?)^$", text):
        for name in re.findall(r"(?m)^  (?!help )(\S+)", listed):
            yield from commands(*words, name)


def compact(text: str) -> str:
    """Leaves out the blank lines among the flags, and a heading that has no flag left."""
    text = re.sub(r"\n\n+(?= +(--?[a-zA-Z][\w, -]*( <.*>)?\n {10}|\[|<))", "\n", text)
    return re.sub(r"\n\n+", "\n\n", re.sub(r"Options:\n+(?=\S|\Z)", "", text)).strip()


def pages() -> dict[Path, str]:
    sections = (f"\n## {name}\n\n```text\n{text}\n```\n" for name, text in commands())
    return {
        Path(__file__).with_name("cli.md"): CLI + "".join(sections),
        Path(__file__).with_name(
            "config.md"
        ): f"{CONFIG}\n```toml\n{gpud('config', 'sample')}```\n",
    }


if __name__ == "__main__":
    for path, page in pages().items():
        path.write_text(page)
