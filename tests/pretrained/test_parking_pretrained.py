"""Real models give the same bits when they are parked before every call as when they never are."""

import pytest
from parked_libraries import LEARNERS, steps


@pytest.mark.parametrize("cls", LEARNERS)
def test_parking_changes_no_bit(cls, tmp_path):
    unbroken = steps(cls, True, "cpu", tmp_path, parks=False)
    assert len(set(map(repr, unbroken))) == len(unbroken)
    assert steps(cls, True, "cpu", tmp_path, parks=True) == unbroken
