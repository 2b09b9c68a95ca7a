"""An affine map of one site's parameters, through which its pseudo-likelihood has the `Sandwich`'s spread.

The map acts on couplings and fields, within the directions that the model's latents can move them. So priors,
however they are parameterised, are left alone.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pyro_ising.bayes.sandwich import Sandwich
from pyro_ising.data.reading import read_table
from pyro_ising.data.rows import RowOptions
from pyro_ising.distributions.ising import Ising
from pyro_ising.estimation.cells import Cells, Moments, RowBlock
from pyro_ising.estimation.conditionals import DENSE_LIMIT, Conditionals
from pyro_ising.estimation.design import Design
from pyro_ising.estimation.louis import LostMoments, less_lost
from pyro_ising.estimation.predictors import DensePredictor
from pyro_ising.graphs.polynomial import evaluate, local_fields
from pyro_ising.utils.devices import delivered
from pyro_ising.utils.tensors import shape_of, with_batch_axes

# H and V come from rows simulated at the mode, which works with one observed row or fewer rows than parameters.
_LEAST_ROWS = 1000
_ROWS_PER_DIRECTION = 10
_LEAST_COPIES = 8
_VALUES_PER_PASS = 2**22


@dataclass(frozen=True)
class Adjustment:
    """Each tuple holds the coupling's part and then the field's. Their axes before the last match the data's."""

    centre: tuple[Tensor, ...]
    basis: tuple[Tensor, ...]  # (*centre.shape, directions), with orthonormal columns
    stretch: Tensor  # C − I, in that basis
    shift: Tensor | float = 0.0  # from the peak of the observed cells to that of their completions, in that basis

    @classmethod
    def at(
        cls, ising: Ising, jacobian: tuple[Tensor, ...], data: Tensor, scored: Tensor, weights: Tensor
    ) -> Adjustment:
        """For a site at its mode. `weights` counts each row, and has the site's whole batch shape.

        `scored` is `(copies, *batch, nodes)`: the completions of `data`, or a single copy if it is complete.
        """
        mode = tuple(part.detach().double() for part in padded_parameters(ising, weights.dim()))
        flat = _orthonormal(torch.cat([part.flatten(0, -2) for part in jacobian]).double())
        pieces = flat.split([part.numel() for part in mode])
        basis = tuple(piece.view(*part.shape, flat.shape[1]) for piece, part in zip(pieces, mode, strict=True))
        if not flat.shape[1]:
            return cls(mode, basis, flat.new_zeros(0, 0))
        curvature, covariance = sandwich_moments(ising, mode, basis, weights)

        # Where no simulated spin ever moves, there is nothing to calibrate: the floor leaves those directions be.
        floor = 1e-7 * curvature.diagonal().max().clamp(min=1e-9) * torch.eye(len(curvature)).to(curvature)
        curvature, covariance = curvature + floor, covariance + floor
        observed = curvature
        if data.isnan().any():
            lost = _lost_moments(ising, mode, basis, data, weights)
            observed = less_lost(curvature, lost.curvature)
            inflation = curvature @ torch.linalg.inv(observed)
            covariance = less_lost(covariance, lost.covariance) + lost.covariance / len(scored)
            covariance = inflation @ covariance @ inflation.T
        sandwich = Sandwich(curvature, covariance)
        stretch = sandwich.stretch(sandwich.ratios.rsqrt() - 1)

        # The map must fix the pseudo-likelihood's own peak, which the prior has pulled the mode away from.
        def score(coupling: Tensor, field: Tensor) -> Tensor:
            by_row = ising.family.log_pseudolikelihood(ising.topology.hypergraph, coupling, field, scored.double())
            return (by_row.mean(0) * weights).sum()

        slope = torch.cat([part.flatten() for part in torch.func.grad(score, (0, 1))(*mode)]) @ flat
        while (step := torch.linalg.solve(observed + floor, slope)).isfinite().all() and (flat @ step).abs().max() > 1:
            floor = 10 * floor
        shift = torch.linalg.solve(curvature + floor, slope) - step
        centre = tuple(part + directions @ step for part, directions in zip(mode, basis, strict=True))
        dtype = ising.field.dtype
        centre, basis = (tuple(part.to(dtype) for part in parts) for parts in (centre, basis))
        return cls(centre, basis, stretch.to(dtype), shift.to(dtype))

    def to(self, device: torch.device) -> Adjustment:
        centre, basis = (tuple(delivered(part, device) for part in parts) for parts in (self.centre, self.basis))
        shift = delivered(self.shift, device) if isinstance(self.shift, Tensor) else self.shift
        return Adjustment(centre, basis, delivered(self.stretch, device), shift)

    def __call__(self, ising: Ising) -> Ising:
        """The site's distribution with its parameters mapped. Axes left of the data's, such as particles, pass."""
        axes = self.centre[0].dim()
        parameters = padded_parameters(ising, axes - 1)
        # An infinite field is a constant, which no direction moves.
        offsets = [
            (part - centre).where(centre.isfinite(), 0).flatten(-axes).to(basis) @ basis.flatten(0, -2)
            for part, centre, basis in zip(parameters, self.centre, self.basis, strict=True)
        ]
        change = (offsets[0] + offsets[1]) @ self.stretch.T + self.shift
        coupling, field = (
            part + torch.unflatten(change @ basis.flatten(0, -2).T, -1, shape_of(basis)[:-1])
            for part, basis in zip(parameters, self.basis, strict=True)
        )
        adjusted = Ising(
            ising.topology, coupling, field, likelihood="pseudo", sampler=ising.sampler, validate_args=False
        )
        return adjusted.expand(torch.broadcast_shapes(adjusted.batch_shape, ising.batch_shape))


def padded_parameters(ising: Ising, batch_axes: int) -> tuple[Tensor, ...]:
    """The coupling and the field as they were given, with at least that many batch axes."""
    return tuple(with_batch_axes(part, batch_axes) for part in ising.unexpanded_parameters)


def _orthonormal(jacobian: Tensor) -> Tensor:
    lengths = jacobian.norm(dim=0)
    # A latent that barely moves anything at the mode, such as a shrunken coupling, still spans its direction.
    vectors, values, _ = torch.linalg.svd(jacobian[:, lengths > 0] / lengths[lengths > 0], full_matrices=False)
    return vectors[:, values > 1e-5]  # type: ignore[no-any-return]


def sandwich_moments(
    ising: Ising, mode: tuple[Tensor, ...], basis: tuple[Tensor, ...], weights: Tensor, data: Tensor | None = None
) -> Moments:
    """H and V in the basis, for a data set of this size: from simulated rows, or from `data` if given."""
    topology, directions = ising.topology, basis[0].shape[-1]
    wanted = max(_LEAST_ROWS, _ROWS_PER_DIRECTION * directions)
    if all(part.shape[:-1].numel() == 1 for part in mode):
        # The rows are alike, so only their total matters.
        mode, basis = tuple(part.flatten() for part in mode), tuple(part.flatten(0, -2) for part in basis)
        data, weights = None if data is None else data[weights > 0], weights.sum()
    if data is None:
        copies = math.ceil(wanted / max(int(weights.count_nonzero()), 1))
        data = Ising(topology, mode[0], mode[1], sampler=ising.sampler).expand(weights.shape).sample((copies,))
    spins = data.reshape(-1, *weights.shape, topology.num_nodes)
    weights = weights / len(spins)

    if not weights.dim() and topology.num_terms + topology.num_nodes <= min(4 * directions, DENSE_LIMIT):
        # Nearly every term has a latent of its own, so each node's few terms are cheaper than all the directions.
        conditionals, flat = (
            Conditionals.of(read_table(spins, topology, None, ising.family, RowOptions())),
            torch.cat(basis),
        )
        return Moments(*(weights * flat.T @ part @ flat for part in conditionals.moments(Design.join(*mode)[None])))
    passes = spins.split(max(_VALUES_PER_PASS // (spins[0].numel() * directions), 1))
    return Moments.of((_cells(ising, mode, basis, rows, weights) for rows in passes), directions, spins)


def _lost_moments(
    ising: Ising, mode: tuple[Tensor, ...], basis: tuple[Tensor, ...], data: Tensor, weights: Tensor
) -> LostMoments:
    """What the missing cells take from H and from V, in the basis."""
    directions = basis[0].shape[-1]
    copies = max(math.ceil(_LEAST_ROWS / int(data.isnan().any(-1).sum())), _LEAST_COPIES)
    model = Ising(ising.topology, mode[0], mode[1], sampler=ising.sampler).expand(weights.shape)
    scores, statistics, lost = [], [], LostMoments(directions, basis[0])
    for rows in model.sample((copies,), given=data).split(max(_VALUES_PER_PASS // (data.numel() * directions), 1)):
        cells = _cells(ising, mode, basis, rows, weights)
        scores.append(cells.predictor.transpose_by_row(cells.residuals())[0])
        statistics.append(evaluate(ising.topology.hypergraph, basis[0].mT, basis[1].mT, rows[..., None, :]))
    by_copy = copies, -1, directions
    lost.add(torch.cat(scores).reshape(by_copy), torch.cat(statistics).reshape(by_copy), weights.flatten())
    return lost


def _cells(ising: Ising, mode: tuple[Tensor, ...], basis: tuple[Tensor, ...], rows: Tensor, weights: Tensor) -> Cells:
    """Rows of any batch shape as one table at the mode, under a predictor whose parameters are the directions."""
    graph = ising.topology.hypergraph
    table = 1, -1, graph.num_nodes
    columns = local_fields(graph, basis[0].mT, basis[1].mT, rows[..., None, :]).flatten(0, -3).transpose(0, 1)
    cell_weights = weights.expand(rows.shape[:-1]).reshape(1, -1, 1)
    block = RowBlock(DensePredictor(columns[None].contiguous()), ising.family, rows.reshape(table), cell_weights)
    return Cells(block, local_fields(graph, mode[0], mode[1], rows).reshape(table))
