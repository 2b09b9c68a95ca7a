"""Collapsed Gibbs updates of one coupling at a time, with its prior variance, under a Gaussian.

Its loss is `θᵀPθ/2 − pull·θ`. The fields are integrated out. Held still, they would pin every coupling whose spins are
far from balanced.
"""

from __future__ import annotations

from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import torch
from numba import njit
from numpy.typing import NDArray
from torch import Tensor

from pyro_ising.estimation.design import Design
from pyro_ising.utils.disk_cache import on_disk
from pyro_ising.utils.threads import run_in_shares

# A NumPy array or a SciPy sparse one, which share the operators used here.
Matrix: TypeAlias = Any
Floats: TypeAlias = NDArray[np.float64]


def times(vectors: Tensor, matrix: Matrix) -> Tensor:
    """`vectors @ matrix`."""
    if isinstance(matrix, np.ndarray):
        # NumPy's BLAS has threads of its own, which would fight torch's.
        return vectors @ torch.from_numpy(matrix)
    return torch.from_numpy(np.ascontiguousarray(vectors.numpy() @ matrix))


class Collapsed:
    """A precision P, with the fields integrated out under a normal prior.

    Attributes:
        precision: What is left for the couplings.
    """

    def __init__(self, design: Design, precision: Matrix, field_precision: float) -> None:
        count = self._count = design.num_couplings
        fields = precision[count:, count:]
        if isinstance(precision, np.ndarray):
            self._root = _inverse_roots(fields, field_precision)
            self._crossed = times(torch.from_numpy(self._root.T), precision[count:, :count]).numpy()
            explained = times(torch.from_numpy(self._crossed.T), self._crossed).numpy()
        else:
            self._root = _sparse_inverse_root(design, fields, field_precision)
            self._crossed = self._root.T @ precision[count:, :count]
            explained = self._crossed.T @ self._crossed
        self.precision = precision[:count, :count] - explained

    def reduce(self, pull: Tensor) -> Tensor:
        """What is left for the couplings of a linear term `(chains, size)`."""
        return pull[:, : self._count] - times(times(pull[:, self._count :], self._root), self._crossed)

    def follow(self, change: Tensor) -> Tensor:
        """A change in the couplings, with the change in the fields' conditional mean."""
        return torch.cat([change, -times(times(change, self._crossed.T), self._root.T)], -1)

    def draw_fields(self, couplings: Tensor, pull: Tensor) -> Tensor:
        """These couplings, with fields drawn given them."""
        whitened = times(pull[:, self._count :], self._root) - times(couplings, self._crossed.T)
        return torch.cat([couplings, times(whitened + torch.randn_like(whitened), self._root.T)], -1)

    def scan(
        self, couplings: Tensor, pull: Tensor, visits: Tensor, variances: Tensor, log_ratios: Tensor, redraw: bool
    ) -> tuple[Tensor, Tensor]:
        """Offer each visited coupling the variance that it doesn't have. Returns the couplings, and which changed it.

        Args:
            variances: `(2, chains, couplings)`: the current ones, and those on offer.
            log_ratios: The prior's, for the offers.
            redraw: Draw a coupling anew even if it keeps its variance.
        """
        result, taken = couplings.clone().contiguous(), torch.zeros(couplings.shape, dtype=torch.bool)
        shape = len(couplings), len(visits)
        # Barker's rule. Under Metropolis's, two equally likely variances would alternate, and never mix.
        noise = torch.rand(shape).logit(), torch.randn(shape)
        by_chain = [result, self.reduce(pull).expand_as(result), *variances, log_ratios, *noise, taken]
        shared: list[Any] = [*self._rows, visits.numpy(), redraw]
        arrays = [tensor.contiguous().numpy() for tensor in by_chain]

        def run(chains: slice) -> None:
            _scan(*shared, *(array[chains] for array in arrays))

        pushed = len(self._rows[1]) / self._count**2 * float(result.count_nonzero())
        run_in_shares(run, len(result), len(visits) * (pushed + 20 * len(result)))
        return result, taken

    @cached_property
    def _rows(self) -> tuple[NDArray[Any], ...]:
        from scipy.sparse import csr_array

        rows = csr_array(self.precision)
        return rows.indptr.astype(np.uint32), rows.indices.astype(np.uint32), rows.data, rows.diagonal()


def _inverse_roots(blocks: Floats, ridge: float) -> Floats:
    """W with `W Wᵀ = (block + ridge)⁻¹`, for each block."""
    values, axes = torch.linalg.eigh(torch.from_numpy(blocks))
    return (axes * (values.clamp(min=0) + ridge).rsqrt()[..., None, :]).numpy()  # type: ignore[no-any-return]


def _sparse_inverse_root(design: Design, fields: Matrix, ridge: float) -> Matrix:
    """Only the coefficients of one node share curvature, so the root has a block for each node."""
    from scipy.sparse import csr_array

    by_node = np.arange(fields.shape[0]).reshape(design.field_shape).T
    if not by_node.size:
        return fields
    rows, columns = np.broadcast_arrays(by_node[:, :, None], by_node[:, None])
    roots = _inverse_roots(fields[rows.ravel(), columns.ravel()].reshape(rows.shape), ridge)
    return csr_array((roots.ravel(), (rows.ravel(), columns.ravel())), fields.shape)


@on_disk
@njit(nogil=True, error_model="numpy")
def _scan(
    starts: NDArray[np.uint32],
    columns: NDArray[np.uint32],
    entries: Floats,
    diagonal: Floats,
    visits: NDArray[np.int64],
    redraw: bool,
    couplings: Floats,
    pulls: Floats,
    current: Floats,
    offered: Floats,
    log_ratios: Floats,
    bars: NDArray[np.float32],
    noise: NDArray[np.float32],
    taken: NDArray[np.bool_],
) -> None:
    def push(pull: Floats, term: int, change: float) -> None:
        if change != 0:
            for entry in range(starts[term], starts[term + 1]):
                pull[columns[entry]] -= entries[entry] * change

    def log_evidence(own_pull: float, curvature: float, variance: float) -> float:
        return 0.5 * (own_pull**2 * variance / (1 + curvature * variance) - np.log1p(curvature * variance))  # type: ignore[no-any-return]

    for chain in range(len(couplings)):
        theta, pull = couplings[chain], pulls[chain].copy()
        for term in range(len(theta)):
            push(pull, term, theta[term])
        for visit, term in enumerate(visits):
            curvature = max(diagonal[term], 0.0)
            own_pull = pull[term] + curvature * theta[term]
            variance, offer, gain = current[chain, term], offered[chain, term], log_ratios[chain, term]
            if taken[chain, term]:
                variance, offer, gain = offer, variance, -gain
            gain += log_evidence(own_pull, curvature, offer) - log_evidence(own_pull, curvature, variance)
            if gain > bars[chain, visit]:
                variance, taken[chain, term] = offer, not taken[chain, term]
            elif not redraw:
                continue
            variance /= 1 + curvature * variance
            drawn = variance * own_pull + np.sqrt(variance) * noise[chain, visit]
            push(pull, term, drawn - theta[term])
            theta[term] = drawn
