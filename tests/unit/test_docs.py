"""The manual names tests, files and headings that exist."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_every_guarantee_names_tests_that_exist():
    sources = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    existing = set(re.findall(r"^def (test_\w+)", sources, re.MULTILINE))
    page = (ROOT / "docs/guarantees.md").read_text()
    promises = re.findall(r"^\| \d+ \|.*", page, re.MULTILINE)
    events = page.split("## What survives what\n\n")[1].split("\n\n")[0].splitlines()[2:]
    cells = [cell for event in events for cell in event.split("|")[2:-1]]
    named = [set(re.findall(r"`(test_\w+)`", each)) for each in promises + cells]
    assert promises and cells
    assert all(named)
    assert set().union(*named) - existing == set()


def test_every_link_leads_to_a_file_and_a_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}

    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (
                page,
                path,
                anchor,
            )


def test_every_path_that_the_manual_names_exists():
    folders = "|".join(each.name for each in ROOT.iterdir() if (each / "Cargo.toml").exists())
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        named = re.findall(rf"`((?:{folders}|python|tests)/[\w./*-]*\w)/?`", page.read_text())
        assert [path for path in named if not any(ROOT.glob(path))] == [], page
