"""The search for the largest batch, against made-up models."""

import random

import pytest
from gpud._sizing.curve import Curve, Line
from gpud._sizing.search import Probe, Search


@pytest.mark.parametrize("reports_failures", [True, False])
def test_the_search_ends_near_the_limit_however_wrong_the_curve(reports_failures):
    chance = random.Random(0)
    for _ in range(500):
        is_close = chance.random() < 0.5
        error = chance.uniform(1, 1.08) if is_close else chance.uniform(0.3, 8)
        slope, budget = chance.randint(50, 5000), 1_000_000
        search = Search(Curve((Line(1000, slope),)), 5000, budget, 1 << 30)
        while (size := search.next()) is not None:
            assert size not in [each.batch_size for each in search.probes]
            need = 6000 + int(size * slope * error)
            # A GPU's probe sees neither the fragmentation nor the size of a failure.
            seen = min(need, 6000 + size * slope) if need <= budget else None
            search.probes.append(Probe(size, need <= budget, need if reports_failures else seen))
        limit = (budget - 6000) // (slope * error)
        assert limit * (0.95 if is_close else 0.88) <= search.best <= limit + 1
        assert len(search.probes) <= (4 if is_close else 12)
