import pytest
import torch

from pyro_ising import Auto, Ising, MixingError
from pyro_ising.distributions import models
from tests import reference
from tests.reference import assert_mean, frustrated


def test_errors_are_as_large_as_stated():
    one = frustrated(12, scale=0.6, counts={2: 30, 3: 10})
    copies = Ising(one.topology, one.coupling.expand(200, -1), one.field, sampler=Auto(exact=False))
    value, stderr = copies.log_partition()
    z = (value - reference.log_weight(one, reference.states(12)).logsumexp(0)) / stderr
    assert ((stderr > 0) & (stderr < 0.1)).all()
    assert_mean(z, 0)
    assert_mean(z**2, 1)


@pytest.mark.slow
@pytest.mark.parametrize("coupling", [0.3, 0.6])
def test_the_torus_has_its_exact_log_partition(coupling):
    value, stderr = models.ferromagnet(32, 32, coupling).log_partition()
    assert 0 < stderr < 0.1
    assert abs(value - reference.torus_log_partition(32, torch.tensor(coupling).double())) < 4 * stderr


def test_both_humps_are_counted():
    value, stderr = models.curie_weiss(100, 1.5, 0.005).log_partition(stderr=0.05)
    assert 0 < stderr < 0.05
    assert abs(value - reference.curie_weiss_log_weights(100, 1.5, 0.005).logsumexp(0)) < 4 * stderr


def test_an_unreachable_error_is_refused():
    with pytest.raises(MixingError, match="larger stderr"):
        models.ferromagnet(32, 32, 0.2, sampler=Auto(effort=0.001)).log_partition(stderr=1e-4)


def test_the_estimate_has_the_gradient_of_log_z():
    one = frustrated(6)
    coupling = one.coupling.expand(100, -1).clone().requires_grad_()
    Ising(one.topology, coupling, one.field, sampler=Auto(exact=False)).log_partition().value.sum().backward()
    assert_mean(coupling.grad, reference.law(one) @ reference.products(one.topology, reference.states(6)))
