"""The manual names tests, files and headings that exist."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def test_every_guarantee_names_tests_that_exist():
    sources = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    existing = set(re.findall(r"^def (test_\w+)", sources, re.MULTILINE))
    page = (ROOT / "docs/guarantees.md").read_text()
    promises = re.findall(r"^- .*(?:\n  .*)*", page, re.MULTILINE)
    named = [set(re.findall(r"`(test_\w+)`", promise)) for promise in promises]
    assert promises
    assert all(named)
    assert set().union(*named) - existing == set()


def anchors(page):
    prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text())
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in (*PAGES, ROOT / "CHANGELOG.md"):
        for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken, "\n".join(broken)


def test_every_path_that_the_manual_names_exists():
    folders = "|".join(each.name for each in ROOT.iterdir() if (each / "Cargo.toml").exists())
    for page in PAGES:
        named = re.findall(rf"`((?:{folders}|python|tests)/[\w./*-]*\w)/?`", page.read_text())
        assert [path for path in named if not any(ROOT.glob(path))] == [], page
