"""The Ising model as a Pyro distribution: sampling, fitting, structure learning and model checks."""

from pyro_ising import interop, plot
from pyro_ising.bayes import priors
from pyro_ising.bayes.calibration import calibrate
from pyro_ising.bayes.exchange import Exchange
from pyro_ising.bayes.hidden import HiddenSpinGuide
from pyro_ising.bayes.inference import posterior
from pyro_ising.bayes.posterior_draws import Posterior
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
from pyro_ising.distributions import models
from pyro_ising.distributions.chain import Chain
from pyro_ising.distributions.ising import Ising
from pyro_ising.distributions.kinetic import KineticIsing
from pyro_ising.distributions.outcomes import BestState, Draws, LogPartition
from pyro_ising.families.spins import Spins, as_spins, read_spins
from pyro_ising.fitting.all_terms import fit
from pyro_ising.fitting.bootstrapping import Bootstrap, bootstrap
from pyro_ising.fitting.comparison import Comparison, compare
from pyro_ising.fitting.decimate import decimate
from pyro_ising.fitting.fitted import Fit, FitWarning
from pyro_ising.fitting.interactions import find_interactions
from pyro_ising.fitting.lasso import lasso
from pyro_ising.fitting.recovery import Recovery, recovery, roc
from pyro_ising.fitting.triplets import triplet_errors
from pyro_ising.graphs.topology import Topology
from pyro_ising.nn.module import IsingModule
from pyro_ising.sampling.glauber import Glauber, Persistent
from pyro_ising.sampling.planner import Auto
from pyro_ising.sampling.sampler import MixingError, Report
from pyro_ising.saving import migration as _migration
from pyro_ising.saving.kinds import load
from pyro_ising.selection.path import Path

_migration.register_old_modules()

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
    "KineticIsing",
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
