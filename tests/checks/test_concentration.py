import math

import pytest

from pyro_ising import (
    Ising,
    Multilinear,
    Topology,
    TwoSample,
    concentration_radius,
    dobrushin_margin,
    least_radius,
    mixing_time,
    tail_bound,
)

LATTICE = Topology.grid(10, 10)
HOT, IN_A_FIELD = Ising(LATTICE, -0.1), Ising(LATTICE, -0.1, 0.3)
ETA, LOG = 1 - 4 * math.tanh(0.1), math.log(100)
TRIPLES = Topology(100, [(0, 1, 2)])


def test_the_papers_formulas():
    statistic = Multilinear(LATTICE, -2.0)
    assert dobrushin_margin(HOT) == pytest.approx(ETA)
    assert mixing_time(HOT) == pytest.approx(100 * LOG / ETA)
    assert least_radius(HOT, statistic) == pytest.approx(300 * 2 * 100 * LOG**2 / ETA + 2)
    assert tail_bound(HOT, statistic, 1e7) == pytest.approx(5 * math.exp(-ETA * 1e7 / (1735 * 2 * 100 * LOG)), rel=1e-5)
    assert concentration_radius(HOT, Multilinear(TRIPLES)) == pytest.approx((100 * LOG**2 / ETA) ** 1.5)
    assert concentration_radius(IN_A_FIELD, TwoSample(LATTICE)) == pytest.approx(100 * LOG**2 / ETA)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mixing_time(Ising(LATTICE, 0.3)), "not at high temperature"),
        (lambda: mixing_time(Ising(TRIPLES, 0.01)), "pairwise"),
        (lambda: tail_bound(HOT, Multilinear(LATTICE), 100), "radius of at least"),
        (lambda: tail_bound(IN_A_FIELD, Multilinear(LATTICE), 1e9), "without a field"),
        (lambda: tail_bound(HOT, Multilinear(TRIPLES), 1e9), "bilinear"),
        (lambda: concentration_radius(IN_A_FIELD, Multilinear(LATTICE, center="fitted")), "Theorem 3"),
        (lambda: concentration_radius(HOT, Multilinear(LATTICE, linear=1.0)), "one degree"),
    ],
)
def test_outside_their_hypotheses_they_refuse(call, message):
    with pytest.raises(ValueError, match=message):
        call()
