"""Fit and test the factions of Zachary's karate club, then infer couplings with a short Pyro model."""

import networkx as nx
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import MCMC, NUTS

from pyro_ising import Ising, Topology, fit, goodness_of_fit, neighbor_correlation

pyro.set_rng_seed(0)

print("1. Do friends in the karate club end up in the same faction?\n")
club = nx.karate_club_graph()
with_instructor = pd.Series(dict(club.nodes(data="club"))) == "Mr. Hi"
fitted = fit(with_instructor, club, tied=True)
print(fitted)

print("\n2. Could chance explain that? Test a model in which friendship plays no part.\n")
unrelated = fit(with_instructor, Topology(list(club), []), tied=True)
print(goodness_of_fit(with_instructor, unrelated, {"Agreement between friends": neighbor_correlation(club)}))

print("\n3. Recover the couplings of a ring of five spins from 500 draws, with NUTS.\n")
ring = Topology.grid(1, 5, periodic=True)
truth = torch.tensor([0.6, -0.4, 0.0, 0.3, 0.8])


def model(data):
    coupling = pyro.sample("coupling", dist.Normal(0.0, 1.0).expand([ring.num_terms]).to_event(1))
    with pyro.plate("rows", len(data)):
        pyro.sample("spins", Ising(ring, coupling, likelihood="exact"), obs=data)


mcmc = MCMC(NUTS(model), num_samples=400, warmup_steps=200, disable_progbar=True)
mcmc.run(Ising(ring, truth).sample((500,)))
draws = mcmc.get_samples()["coupling"]
columns = {"pair": ring.terms, "true": truth, "posterior mean": draws.mean(0), "posterior sd": draws.std(0)}
print(pd.DataFrame(columns).to_string(index=False, float_format="{:.2f}".format))
