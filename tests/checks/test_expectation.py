import math

import pytest
import torch
from torch.testing import assert_close

from pyro_ising import Ising, Multilinear, Topology, TwoSample, expectation, statistics
from tests import reference


def squashed(x):
    return torch.stack([x.sum(-1).abs(), (x[..., 0] > x[..., 1]).to(x.dtype)], -1)


def with_gradient(value, *inputs):
    return torch.cat([value.detach()[None], *(part.flatten() for part in torch.autograd.grad(value, inputs))])


def trainable(n):
    model = reference.frustrated(n)
    return model.topology, model.coupling.clone().requires_grad_(), model.field.clone().requires_grad_()


def test_small_models_are_exact_to_the_second_derivative():
    topology, *parameters = trainable(5)
    model = Ising(topology, *parameters)
    assert_close(expectation(model, squashed), reference.law(model) @ squashed(reference.states(5)))

    def value(*parameters):
        return expectation(Ising(topology, *parameters), squashed, {2: -1})

    assert torch.autograd.gradcheck(value, parameters)
    assert torch.autograd.gradgradcheck(value, parameters)


def test_sampled_values_and_gradients_are_unbiased_even_from_three_draws():
    topology, coupling, field = trainable(5)
    scale = torch.tensor(0.7, dtype=torch.float64, requires_grad=True)
    model = Ising(topology, coupling, field)
    given = torch.tensor([1, *[math.nan] * 4])

    def statistic(x):
        return (scale * x.sum(-1)).cos()

    exact = with_gradient(reference.law(model, given) @ statistic(reference.states(5)), coupling, field, scale)
    sampled = [
        with_gradient(expectation(model.expand((500,)), statistic, given, draws=3).mean(), coupling, field, scale)
        for _ in range(100)
    ]
    reference.assert_mean(torch.stack(sampled), exact)


def test_a_lattices_specific_heat_matches_the_closed_form():
    lattice, estimates = Topology.grid(8, 8, periodic=True), []
    for _ in range(20):
        coupling = torch.tensor(0.3, dtype=torch.float64, requires_grad=True)
        estimates.append(with_gradient(expectation(Ising(lattice, coupling), Multilinear(lattice)), coupling))
    heat = (reference.torus_bond_sum(8, 0.3001) - reference.torus_bond_sum(8, 0.2999)) / 0.0002
    reference.assert_mean(torch.stack(estimates), torch.stack([reference.torus_bond_sum(8, 0.3), heat]))


def test_batches_given_spins_and_infinite_fields_broadcast():
    model = reference.frustrated(5, batch=(3,))
    model = Ising(model.topology, model.coupling, model.field.index_fill(1, torch.tensor(4), -math.inf))
    given = torch.tensor([[1, *[math.nan] * 4], [math.nan, -1, *[math.nan] * 3]])[:, None]
    assert_close(expectation(model, statistics.means, given), model.marginals(given))
    sampled = expectation(model, statistics.means, given, draws=8)
    assert sampled.shape == (2, 3, 5)
    assert_close(sampled[..., 4], torch.full_like(sampled[..., 4], -1))


def test_statistics_that_arent_of_one_row_are_refused():
    model = Ising(Topology.complete(3), 0.1)
    with pytest.raises(TypeError, match="single rows"):
        expectation(model, TwoSample(model.topology))
    with pytest.raises(ValueError, match="leading axes"):
        expectation(model, torch.sum)
