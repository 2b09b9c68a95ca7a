"""Bring `posterior`'s chains to where the posterior lies, from a Gaussian fitted to one likelihood or the other."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_ising.bayes.chains import Chains, CorrectedChains, GaussianChains
from pyro_ising.bayes.laplace import LaplaceApproximation
from pyro_ising.bayes.mixtures import Mixture, Spikes
from pyro_ising.bayes.targets import Calibrated, Exact, Exchanged, Gaussian, Target
from pyro_ising.bayes.thinning import is_worth_thinning
from pyro_ising.bayes.variational import Variational
from pyro_ising.estimation.conditionals import Conditionals
from pyro_ising.estimation.design import Design
from pyro_ising.estimation.estimate import SEPARATED_RIDGE, Estimate, starting_point
from pyro_ising.estimation.lost_information import cost_of_missing_cells
from pyro_ising.estimation.missing import completed_for_selection
from pyro_ising.estimation.solver import Penalty, minimise
from pyro_ising.utils.progress import progress

_PILOT_ITERATIONS, _PILOT_DRAWS = 24, 32
_WARM_UP = 60


class Pilot(NamedTuple):
    gaussian: Variational
    theta: Tensor  # its chains' last states


@dataclass
class Start:
    """For one data set and one prior."""

    conditionals: Conditionals
    mixture: Mixture
    field_scale: float
    method: str
    variance_factors: Tensor | None = None  # of each parameter, which only the calibrated target can follow

    @cached_property
    def pilot(self) -> Pilot:
        """The variational fit, which starts from the mode under a normal prior."""
        design, mixture, completed = self.conditionals.design, self.mixture, self._completed
        independent = starting_point(self.conditionals).theta
        ridge = torch.full_like(independent, self.field_scale**-2)
        inclusion = mixture.inclusion if isinstance(mixture, Spikes) else 1
        design.split(ridge).couplings[:] = design.multiplicity / mixture.slab[0] / inclusion
        penalty = Penalty(ridge, torch.ones_like(ridge, dtype=torch.bool))
        mode = minimise(completed, independent, penalty, slack=100).theta
        gaussian, theta = Variational.fitted(completed, mode), mode.repeat(len(mixture.latent), 1)
        for _ in progress(range(6 if self.method == "variational" else 3), "Approximating the posterior"):
            chains, visited = GaussianChains(design, mixture, theta, gaussian, self.field_scale), list[Tensor]()
            chains.warm_up(_PILOT_ITERATIONS)
            while len(visited) * len(theta) < _PILOT_DRAWS:
                chains.warm_up(2)
                visited.append(chains.theta)
            gaussian, theta = Variational.fitted(completed, torch.cat(visited), gaussian), chains.theta
        return Pilot(gaussian, theta)

    def from_pseudolikelihood(self) -> Chains:
        """Warm chains for the method."""
        gaussian, theta = self.pilot
        chains: Chains
        if self.method == "variational":
            chains = GaussianChains(self.conditionals.design, self.mixture, theta, gaussian, self.field_scale)
        else:
            target: Target
            rows, factors = self.conditionals, self.variance_factors
            if self.method == "calibrated":
                if rows.data.is_incomplete and is_worth_thinning(rows):
                    # Too many rows to impute at each step. They are imputed once, and what they lack widens the law.
                    rows, factors = self._completed, self._cost_of_missing_cells() * (1 if factors is None else factors)
                target = Calibrated(self._completed, gaussian, factors)
            else:
                target = (Exact if self.method == "exact" else Exchanged)(self._completed, gaussian)
            chains = CorrectedChains(rows, self.mixture, theta, target, self.field_scale)
        chains.warm_up(_WARM_UP * (5 if self.method == "exchange" else 1))
        return chains

    def from_likelihood(self, method: str) -> Chains:
        """Warm chains for `"exact"` or `"laplace"`, from the true posterior's mode."""
        design, mixture = self.conditionals.design, self.mixture
        # The pilot leaves a sparse prior's variances about where the posterior has them.
        laplace = LaplaceApproximation.at_mode(self.conditionals, self.variances(), self.pilot.gaussian.centre)
        theta, target = laplace.centre.repeat(len(mixture.latent), 1), Gaussian(laplace)
        design.split(theta).couplings.mul_(mixture.variances(mixture.latent) > 0)
        chains = CorrectedChains(self._completed, mixture, theta, target, self.field_scale)
        chains.warm_up(_WARM_UP)
        if method == "exact":
            exactly = Exact(self._completed, laplace)
            chains = CorrectedChains(self.conditionals, mixture, chains.theta, exactly, self.field_scale)
            chains.warm_up(_WARM_UP)
        return chains

    def variances(self) -> Tensor:
        """Each parameter's prior variance `(1, size)`, as the chains now have it on average."""
        couplings = self.mixture.variances(self.mixture.latent).mean(0)
        fields = couplings.new_full((self.conditionals.size - len(couplings),), self.field_scale**2)
        return Design.join(couplings, fields)[None]

    def _cost_of_missing_cells(self) -> Tensor:
        theta, free = self.pilot.gaussian.centre, torch.ones_like(self.pilot.gaussian.centre, dtype=torch.bool)
        estimate = Estimate(theta, torch.full_like(theta, SEPARATED_RIDGE), free, ~free, free[:, 0])
        return cost_of_missing_cells(self.conditionals, self._completed, estimate)

    @cached_property
    def _completed(self) -> Conditionals:
        completed = completed_for_selection(self.conditionals)
        # The other chains impute for themselves, so the Gaussian that guides them is that of complete rows.
        return completed if self.method == "variational" else completed.with_data(replace(completed.data, source=None))
