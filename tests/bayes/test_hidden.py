import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI, Trace_ELBO
from torch.testing import assert_close

from pyro_ising import HiddenSpinGuide, Ising, Persistent, Topology
from tests.reference import law, states

LATTICE = Topology.grid(2, 3)


@pytest.mark.parametrize("likelihood", ["exact", "estimated"])
def test_svi_reaches_the_posterior_with_the_spins_summed_out(likelihood):
    seen = Ising(LATTICE, 0.35).sample((200,)) + torch.randn(200, 6)
    chains = Persistent(200, 5)

    def model(seen):
        theta = pyro.sample("theta", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(seen)):
            spins = pyro.sample("spins", Ising(LATTICE, theta[..., None], likelihood=likelihood, sampler=chains))
            pyro.sample("seen", dist.Normal(spins, 1.0).to_event(1), obs=seen)

    guide = HiddenSpinGuide(model)
    svi = SVI(model, guide, pyro.optim.ClippedAdam({"lr": 0.05, "lrd": 0.993, "clip_norm": 1e4}), Trace_ELBO())
    for _ in range(500):
        svi.step(seen)

    grid = torch.linspace(0, 0.8, 161, dtype=torch.float64)
    noise = dist.Normal(states(6), 1.0).log_prob(seen[:, None]).sum(-1).exp()
    weights = (torch.stack([(noise @ law(Ising(LATTICE, theta))).log().sum() for theta in grid]) - grid**2 / 2).softmax(
        0
    )
    mean = weights @ grid
    assert abs(guide.guide.median()["theta"] - mean) < (weights @ (grid - mean) ** 2).sqrt() / 2


def test_the_evidence_is_read_from_any_elementwise_likelihood():
    def model(image, votes):
        spins = pyro.sample("spins", Ising(LATTICE, 0.3, 0.1, likelihood="unnormalized"))
        pyro.sample("image", dist.Normal(spins.view(2, 3), 2.0).to_event(2), obs=image)
        with pyro.plate("raters", 4, dim=-2), pyro.plate("nodes", 6, dim=-1):
            pyro.sample("votes", dist.Bernoulli(torch.where(spins > 0, 0.8, 0.2)), obs=votes)

    image, votes = torch.randn(2, 3), torch.randint(2, (4, 6)).float()
    expected = 0.1 + image.flatten() / 4 + (2 * votes - 1).sum(0) * torch.tensor(4.0).log() / 2
    guide = HiddenSpinGuide(model)
    assert_close(guide.posterior(image, votes).field, expected)
    assert guide(image, votes)["spins"].shape == (6,)


@pytest.mark.parametrize(
    ("likelihood", "blur", "message"),
    [
        ("pseudo", lambda x: x, "wrong model"),
        ("unnormalized", lambda x: x + x.roll(1), "one spin for each"),
        ("unnormalized", lambda x: x * x.roll(1), "one spin for each"),
        ("unnormalized", lambda x: x.flip(0), "one spin for each"),
    ],
)
def test_what_it_cannot_serve_is_refused(likelihood, blur, message):
    def model(seen):
        spins = pyro.sample("spins", Ising(LATTICE, 0.3, likelihood=likelihood))
        pyro.sample("seen", dist.Normal(blur(spins), 1.0).to_event(1), obs=seen)

    for _ in range(20):
        with pytest.raises(ValueError, match=message):
            HiddenSpinGuide(model).posterior(torch.randn(6))
