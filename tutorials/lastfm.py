"""Is musical taste on Last.fm's friendship network an Ising model?

This is the study of Daskalakis, Dikkala and Kamath (2017), section 5.2. A user's spin is +1 if the artist is among
their favourites. The data are `hetrec2011-lastfm-2k` from GroupLens (Cantador, Brusilovsky and Kuflik, 2011; for
non-commercial use). Unpack them into a folder `lastfm`, and set PYRO_ISING_DATA to the folder above it.
"""

import math
import os
import sys
from pathlib import Path

import networkx as nx
import pandas as pd
import pyro
import torch

from pyro_ising import Multilinear, Topology, as_spins, fit, goodness_of_fit

# The paper's estimate of the field, and the Z1 and Z2 that it prints.
PRINTED = {"Lady Gaga": (-0.481, 9017.3, 106540), "The Beatles": (-0.355, 2157.8, 22196)}


def load(folder, artists=10):
    """The friendships, and a table of who lists each of the most popular artists."""
    friends = pd.read_csv(folder / "user_friends.dat", sep="\t")
    listens = pd.read_csv(folder / "user_artists.dat", sep="\t")
    names = pd.read_csv(folder / "artists.dat", sep="\t", index_col="id", usecols=["id", "name"], quoting=3)["name"]
    graph = nx.from_pandas_edgelist(friends, "userID", "friendID")
    popular = listens.artistID.value_counts().index[:artists]
    users = pd.Index(graph.nodes)
    fans = {names[artist]: users.isin(listens.userID[listens.artistID == artist]) for artist in popular}
    return graph, pd.DataFrame(fans, index=users)


def statistic_terms(graph):
    """The pairs and weights of Z1 and Z2. The printed Z2 counts friends twice if they also have a friend in common."""
    friends = Topology.from_networkx(graph)
    near = friends.within(2)
    weights = [2.0 if graph.has_edge(u, v) and nx.common_neighbors(graph, u, v) else 1.0 for u, v in near.terms]
    return {"Z1": (friends, 1.0), "Z2": (near, torch.tensor(weights, dtype=torch.float64))}


def printed_statistics(terms, fans, field):
    return [Multilinear(*pairs, center=math.tanh(field))(as_spins(fans, pairs[0])).item() for pairs in terms.values()]


def study(graph, terms, fans):
    fitted = fit(fans, graph, tied=True)
    row = {
        "fans": fans.sum(),
        "field": fitted.model.field[0].item(),
        "coupling": fitted.model.coupling[0].item(),
    }
    statistics = {name: Multilinear(*pairs, center="fitted") for name, pairs in terms.items()}
    for method in ("plug_in", "calibrated"):
        test = goodness_of_fit(fans, fitted, statistics, method=method)
        row |= {f"{name} {method}": verdict(p_value) for name, p_value in zip(terms, test.p_value, strict=True)}
    return row


def verdict(p_value):
    return f"{'rejected' if p_value <= 0.05 else 'kept'} ({p_value:.3f})"


def main():
    if "PYRO_ISING_DATA" not in os.environ:
        sys.exit(__doc__)
    pyro.set_rng_seed(0)
    graph, table = load(Path(os.environ["PYRO_ISING_DATA"]) / "lastfm")
    terms = statistic_terms(graph)
    for artist, (field, *printed) in PRINTED.items():
        z1, z2 = printed_statistics(terms, table[artist], field)
        print(f"{artist}: Z1 = {z1:.1f} and Z2 = {z2:.1f}; the paper prints {printed[0]} and {printed[1]}.")
    results = pd.DataFrame([study(graph, terms, fans) for _, fans in table.items()], index=table.columns)
    print(f"\nVerdicts at the 5% level, with p-values:\n{results.to_string(float_format='{:.4f}'.format)}")
    print("\nThe plug-in test is the paper's. The calibrated one allows for the parameters having been fitted.")


if __name__ == "__main__":
    main()
