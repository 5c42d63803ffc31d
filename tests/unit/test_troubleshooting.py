"""The troubleshooting page quotes messages that the product really has."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_every_quoted_message_is_in_the_source():
    files = [*ROOT.glob("python/**/*.py"), *ROOT.glob("*/src/**/*.rs")]
    # A long string goes on after a backslash in Rust, and in another literal in Python.
    source = re.sub(r'\\\n\s*|"\n\s*f?"', "", "".join(each.read_text() for each in files))
    cells = re.findall(r"^\| (`.*?`) \|", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    quotes = [quote for cell in cells for quote in re.findall(r"`(.*?)`", cell)]
    assert quotes
    assert [part for each in quotes for part in each.split("…") if part.strip() not in source] == []
