"""The Ising model as a Pyro distribution: sampling, fitting, structure learning and model checks."""

from pyro_ising import interop, models, plot
from pyro_ising.bayes import priors
from pyro_ising.bayes.calibration import calibrate
from pyro_ising.bayes.exchange import Exchange
from pyro_ising.bayes.hidden import HiddenSpinGuide
from pyro_ising.bayes.inference import posterior
from pyro_ising.bayes.result import Posterior
from pyro_ising.chain import Chain
from pyro_ising.checks import statistics
from pyro_ising.checks.concentration import (
    concentration_radius,
    dobrushin_margin,
    least_radius,
    mixing_time,
    tail_bound,
)
from pyro_ising.checks.expectation import expectation
from pyro_ising.checks.goodness import GoodnessOfFit, goodness_of_fit, rejected_by_mple
from pyro_ising.checks.multilinear import Multilinear, TableStatistic, TwoSample, neighbor_correlation
from pyro_ising.checks.predictive import PredictiveCheck, posterior_predictive
from pyro_ising.distribution import Ising
from pyro_ising.learning.bootstrapping import Bootstrap, bootstrap
from pyro_ising.learning.comparison import Comparison, compare
from pyro_ising.learning.decimation import decimate
from pyro_ising.learning.fitting import fit
from pyro_ising.learning.interactions import find_interactions, triplet_errors
from pyro_ising.learning.lasso import lasso
from pyro_ising.learning.module import IsingModule
from pyro_ising.learning.path import Path
from pyro_ising.learning.recovery import Recovery, recovery, roc
from pyro_ising.learning.result import Fit, FitWarning
from pyro_ising.results import BestState, Draws, LogPartition
from pyro_ising.sampling.glauber import Glauber, Persistent
from pyro_ising.sampling.planner import Auto
from pyro_ising.sampling.sampler import MixingError, Report
from pyro_ising.saving import load
from pyro_ising.spins import Spins, as_spins, read_spins
from pyro_ising.topology import Topology

__all__ = [
    "Auto",
    "BestState",
    "Bootstrap",
    "Chain",
    "Comparison",
    "Draws",
    "Exchange",
    "Fit",
    "FitWarning",
    "Glauber",
    "GoodnessOfFit",
    "HiddenSpinGuide",
    "Ising",
    "IsingModule",
    "LogPartition",
    "MixingError",
    "Multilinear",
    "Path",
    "Persistent",
    "Posterior",
    "PredictiveCheck",
    "Recovery",
    "Report",
    "Spins",
    "TableStatistic",
    "Topology",
    "TwoSample",
    "as_spins",
    "bootstrap",
    "calibrate",
    "compare",
    "concentration_radius",
    "decimate",
    "dobrushin_margin",
    "expectation",
    "find_interactions",
    "fit",
    "goodness_of_fit",
    "interop",
    "lasso",
    "least_radius",
    "load",
    "mixing_time",
    "models",
    "neighbor_correlation",
    "plot",
    "posterior",
    "posterior_predictive",
    "priors",
    "read_spins",
    "recovery",
    "rejected_by_mple",
    "roc",
    "statistics",
    "tail_bound",
    "triplet_errors",
]
