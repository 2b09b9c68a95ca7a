import pytest
import torch

from pyro_ising import Ising, Topology, fit, posterior
from pyro_ising.bayes import thinning
from pyro_ising.bayes.targets import Calibrated
from pyro_ising.bayes.variational import Variational


def test_a_thinned_table_has_the_whole_ones_target(monkeypatch):
    """With a rare item and a near copy, each of which only a few rows inform."""
    truth = Ising(Topology(5, [(1, 2), (2, 3), (3, 4)]), [3.3, 0.3, -0.3], [-3.5, 0.0, 0.0, 0.3, -0.2])
    fitted = fit(truth.sample((40_000,)), covariates=torch.randn(40_000), method="pseudo")
    conditionals, centre = fitted.conditionals, fitted.estimate.theta
    target = Calibrated(conditionals, Variational.fitted(conditionals, centre), None)
    draws = torch.distributions.MultivariateNormal(centre[0], precision_matrix=target.precision).sample((30,))

    def remainders():
        target.observe(conditionals.with_data(conditionals.data.for_each_of(len(draws))))
        return target.remainder(draws)

    whole = remainders()
    monkeypatch.setattr(thinning, "_LEAST_ROWS", 4000)
    assert thinning.thinned(conditionals).data.spins.shape[1] < 4200
    # The log density itself has a standard deviation of 3.2 over these draws.
    assert 0 < (remainders() - whole).std() < 0.15


@pytest.mark.slow
def test_missing_cells_widen_a_thinned_posterior_as_they_do_the_fit(monkeypatch):
    monkeypatch.setattr(thinning, "_LEAST_ROWS", 2000)
    data, covariates = Ising(Topology.grid(1, 5), 0.3, 0.1).sample((12_000,)), torch.randn(12_000)
    data[:, 3:][torch.rand(12_000, 2) < 0.4] = torch.nan
    post = posterior(data, covariates=covariates, draws=2000, method="calibrated").summary()
    fitted = fit(data, covariates=covariates).summary()
    assert fitted.se["coupling[3, 4]"] > 1.4 * fitted.se["coupling[0, 1]"]
    # Each side has the noise of eight imputations, which is up to a fifth of a standard error.
    assert ((post["mean"] - fitted.estimate).abs() < 4 * (2 * 0.2**2 + 1 / post.ess) ** 0.5 * fitted.se).all()
    assert ((post.sd / fitted.se - 1).abs() < 4 * (2 * post.ess) ** -0.5).all()
