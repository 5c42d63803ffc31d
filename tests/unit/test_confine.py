"""How a script's CUDA_VISIBLE_DEVICES is read within its grant."""

import random

import pytest
from gpud._startup.sitecustomize import confine


@pytest.mark.parametrize(
    ("asked", "grant", "given"),
    [
        ("0", "3", "3"),
        ("0,1,2,3", "3", "3"),
        ("1, 0", "2,3", "3,2"),
        ("3", "2,3", "3"),
        ("GPU-b", "2,3", "3"),
        ("GPU-other", "2,3", "2"),
        ("1", "GPU-a,GPU-b", "GPU-b"),
        ("", "3", ""),
        ("-1", "3", ""),
        ("0", "", ""),
    ],
)
def test_a_list_of_gpus_is_read_within_the_grant(asked, grant, given):
    assert confine(asked, grant, "GPU-a,GPU-b") == given


def test_no_list_leaves_the_grant_and_a_child_reads_it_as_its_parent_did():
    chance = random.Random(0)
    for _ in range(2000):
        grant = chance.sample("01234567", chance.randrange(5))
        names = chance.choices([*"0123456789", "-1", "x", "", "GPU-1", "٣"], k=chance.randrange(5))
        known = ",".join(grant), ",".join(f"GPU-{each}" for each in grant)
        given = confine(",".join(names), *known)
        assert set(filter(None, given.split(","))) <= set(grant)
        assert confine(given, *known) == given
