"""Real models give the same bits when they are parked between every two calls as when never."""

import pytest
from parked_libraries import LEARNERS, steps


@pytest.mark.parametrize("cls", LEARNERS)
def test_parking_changes_no_bit(cls, tmp_path):
    unbroken = steps(cls, True, "cpu", tmp_path, parks=False)
    assert len(set(map(repr, unbroken))) == len(unbroken)
    assert steps(cls, True, "cpu", tmp_path, parks=True) == unbroken
