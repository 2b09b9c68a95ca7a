"""Recover the coupling of a hidden 64×64 field from one noisy image, in a Pyro model, and denoise it."""

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Trace_ELBO

from benchmarks.common import show, timed
from pyro_ising import HiddenSpinGuide, Ising, Persistent, Topology

LATTICE = Topology.grid(64, 64)


def recover(seen):
    pyro.clear_param_store()
    chains = Persistent(chains=16, sweeps=10)

    def model(seen):
        coupling = pyro.sample("coupling", dist.Uniform(0.0, 0.6))
        prior = Ising(LATTICE, coupling[..., None], likelihood="estimated", sampler=chains)
        spins = pyro.sample("spins", prior)
        pyro.sample("seen", dist.Normal(spins, 1.0).to_event(1), obs=seen)

    guide = HiddenSpinGuide(model)
    svi = SVI(model, guide, pyro.optim.ClippedAdam({"lr": 0.05, "lrd": 0.995, "clip_norm": 1e3}), Trace_ELBO())
    for _ in range(600):
        svi.step(seen)
    return guide.guide.median()["coupling"].item(), guide.posterior(seen).marginals(draws=512).sign()


def trial(seed):
    pyro.set_rng_seed(seed)
    truth = Ising(LATTICE, 0.35).sample()
    seen = truth + torch.randn_like(truth)
    (coupling, denoised), seconds = timed(lambda: recover(seen))
    wrong, thresholded = ((guess != truth).float().mean().item() for guess in (denoised, seen.sign()))
    return {
        "seed": seed,
        "coupling": coupling,
        "wrong": wrong,
        "wrong by thresholding": thresholded,
        "seconds": seconds,
    }


if __name__ == "__main__":
    show("True coupling 0.35, noise sd 1", map(trial, range(10)))
