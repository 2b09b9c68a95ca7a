"""The real data, from the folder that PYRO_ISING_DATA names."""

import os
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd


def path(*parts):
    return Path(os.environ["PYRO_ISING_DATA"], *parts)


def adhd():
    return pd.read_csv(path("adhd", "ADHD.csv")).drop(columns="group")


def ability():
    return pd.read_csv(path("ability", "ability.csv"))


def spikes(neurons):
    return np.load(path("spikes", "spikes.npz"))[f"spikes{neurons}"].T


def lastfm(artist):
    """The friendships, and who lists this artist."""
    friends, listens = (pd.read_csv(path("lastfm", f"user_{name}.dat"), sep="\t") for name in ("friends", "artists"))
    ids = pd.read_csv(path("lastfm", "artists.dat"), sep="\t", index_col="name", usecols=["id", "name"], quoting=3)
    graph = nx.from_pandas_edgelist(friends, "userID", "friendID")
    users = pd.Index(graph.nodes)
    return graph, pd.Series(users.isin(listens.userID[listens.artistID == ids.id[artist]]), users)


def exam():
    return pd.read_csv(path("exam", "scores.csv"), index_col=0)
