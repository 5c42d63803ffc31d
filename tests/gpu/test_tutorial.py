"""The tutorial works as it is written, and prints what it shows."""

import importlib.util
import re

import pytest

pytest.importorskip("ipykernel")
import front_end
import pages

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("sklearn"), reason="needs sklearn")


def test_the_tutorial(tmp_path):
    with front_end.starter(tmp_path) as start:
        output = pages.follow("docs/tutorial.md", tmp_path, start(), skip=["Install"])
    assert "Warning" not in output
    scores = [int(each) for each in re.findall(r"(?:scored|lr 0.01:) (\d+)%", output)]
    assert len(scores) == 2 and min(scores) > 85
    # The restored learner has gone on from the three submitted calls.
    losses = [float(each) for each in re.findall(r"^loss (.*)", output, re.M)]
    assert len(losses) == 4 and losses == sorted(set(losses), reverse=True)
