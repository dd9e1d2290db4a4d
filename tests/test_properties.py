"""Random nodes of every op family agree with the CPU provider, through new values and shapes."""

import pytest
from properties import PROPERTIES, RUNS, compare_seeds


@pytest.mark.parametrize("name", PROPERTIES)
def test_property(name, seeds, record_property):
    compared = compare_seeds(name, seeds)
    assert sum(compared) >= len(seeds) * len(RUNS) / 2, "the CPU provider refused most cases"
    record_property("generated models compared with the CPU provider", sum(map(bool, compared)))
