import re

from support import ROOT


def test_every_guarantee_names_tests_that_exist():
    sources = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    existing = set(re.findall(r"^def (test_\w+)", sources, re.MULTILINE))
    promises = re.findall(r"^\| \d+ \|.*", (ROOT / "docs/guarantees.md").read_text(), re.MULTILINE)
    named = [set(re.findall(r"`(test_\w+)`", promise)) for promise in promises]
    assert named
    assert all(named)
    assert set().union(*named) - existing == set()
