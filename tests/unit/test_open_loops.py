"""A sampler's place is found on a Python whose loops over lists have no iterator."""

import sys

import pytest
from gpud._snapshot import open_loops


@pytest.mark.skipif(sys.version_info < (3, 15), reason="an earlier Python has the iterator")
def test_the_rest_of_a_list_is_found_at_every_place():
    def rounds():
        for first in range(0, 3000, 100):
            yield from list(range(first, first + 100))

    for taken in (generator := rounds()):
        rest = open_loops.rest(generator, generator.gi_yieldfrom)
        assert list(rest) == list(range(taken + 1, taken // 100 * 100 + 100))
