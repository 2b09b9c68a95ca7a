"""The exchange algorithm's acceptance ratio, in which an auxiliary data set cancels log Z."""

from __future__ import annotations

import torch
from torch import Tensor

from pyro_ising.distributions.ising import Ising
from pyro_ising.graphs.polynomial import evaluate
from pyro_ising.utils.devices import common_device, device_for_doubles


def exchanged_log_ratios(old: Ising, new: Ising, data: Tensor) -> Tensor:
    """For each row, the log likelihood ratio of a move, with a draw from `new` standing in for that of log Z."""
    device = device_for_doubles(common_device(new.field, data))
    old, new, data = old.to(device), new.to(device), data.to(device)
    shape = torch.broadcast_shapes(new.batch_shape, data.shape[:-1])
    both = torch.stack([data.expand(*shape, -1).double(), new.expand(shape).sample().double()])
    # The parameters are subtracted first, so that an infinite field, which stays as it is, drops out.
    coupling, field = (
        torch.where(after == before, 0, after.double() - before.double())
        for before, after in zip(old.unexpanded_parameters, new.unexpanded_parameters, strict=True)
    )
    changes = evaluate(new.topology.hypergraph, coupling, field, both)
    return changes[0] - changes[1]
