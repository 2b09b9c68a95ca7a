"""The Ising model as a Pyro distribution: sampling, fitting, structure learning and model checks."""

from pyro_ising import models
from pyro_ising.bayes.hidden import HiddenSpinGuide
from pyro_ising.chain import Chain
from pyro_ising.checks.concentration import (
    concentration_radius,
    dobrushin_margin,
    least_radius,
    mixing_time,
    tail_bound,
)
from pyro_ising.checks.goodness import GoodnessOfFit, goodness_of_fit, rejected_by_mple
from pyro_ising.checks.statistics import Multilinear, TableStatistic, TwoSample, neighbor_correlation
from pyro_ising.distribution import Ising
from pyro_ising.learning.fitting import fit
from pyro_ising.learning.result import Fit, FitWarning
from pyro_ising.results import BestState, Draws, LogPartition
from pyro_ising.sampling.glauber import Glauber, Persistent
from pyro_ising.sampling.planner import Auto
from pyro_ising.sampling.sampler import MixingError, Report
from pyro_ising.spins import Spins, as_spins, read_spins
from pyro_ising.topology import Topology

__all__ = [
    "Auto",
    "BestState",
    "Chain",
    "Draws",
    "Fit",
    "FitWarning",
    "Glauber",
    "GoodnessOfFit",
    "HiddenSpinGuide",
    "Ising",
    "LogPartition",
    "MixingError",
    "Multilinear",
    "Persistent",
    "Report",
    "Spins",
    "TableStatistic",
    "Topology",
    "TwoSample",
    "as_spins",
    "concentration_radius",
    "dobrushin_margin",
    "fit",
    "goodness_of_fit",
    "least_radius",
    "mixing_time",
    "models",
    "neighbor_correlation",
    "read_spins",
    "rejected_by_mple",
    "tail_bound",
]
