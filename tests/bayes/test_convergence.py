import torch
from arviz_stats.base import array_stats
from torch.testing import assert_close

from pyro_ising.bayes.convergence import Diagnostics


def test_effective_sizes_are_those_of_an_autoregression_even_beside_constant_columns():
    persistence, records = torch.tensor([0.0, 0.5, 0.8], dtype=torch.float64), [torch.randn(8, 3).double()]
    for _ in range(3999):
        records.append(persistence * records[-1] + (1 - persistence**2).sqrt() * torch.randn(8, 3))
    moving = torch.stack(records, 1)
    diagnostics = Diagnostics.of(torch.cat([moving, torch.zeros(8, 4000, 1), torch.ones(8, 4000, 1)], -1))
    assert_close(diagnostics.ess[:3], 32_000 * (1 - persistence) / (1 + persistence), atol=0, rtol=0.15)
    theirs = array_stats.ess(moving.numpy(), chain_axis=0, draw_axis=1, method="mean")
    assert_close(diagnostics.ess[:3], torch.tensor(theirs), atol=0, rtol=0.05)
    # A term that is never included is fine, and one that is stuck is not.
    assert diagnostics.ess[3:].tolist() == [32_000, 1]
    assert not diagnostics.passed


def test_chains_that_disagree_fail():
    records = torch.randn(4, 500, 1)
    assert Diagnostics.of(records).passed
    assert not Diagnostics.of(records + torch.arange(4)[:, None, None] / 2).passed
