"""`triplet_errors`: the three-point correlations that a fit gets wrong."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from pyro_ising.data.simulation import Simulation
from pyro_ising.data.stand_ins import representative_rows
from pyro_ising.estimation.missing import completed_at
from pyro_ising.fitting.fitted import Fit, require_fit
from pyro_ising.graphs.columns import Data
from pyro_ising.selection.candidates import Leaders, prefixes
from pyro_ising.selection.higher_terms import require_searchable
from pyro_ising.utils.arguments import require_count
from pyro_ising.utils.modes import plain_modes

if TYPE_CHECKING:
    import pandas as pd


_SIMULATED_TABLES = 10


@plain_modes()
def triplet_errors(data: Data, fitted: Fit, count: int = 100, *, weights: Data = None) -> pd.DataFrame:
    """The `count` three-point correlations that the model gets most wrong, worst first.

    Missing three-body terms show as a few errors well above the rest, as Decelle and Ricci-Tersenghi observed. The
    correlations are the connected ones, `E[Π (x − E x)]`. The model's come from ten simulated rows for each real one.

    Returns:
        A frame with the columns `triplet` and `error`, which is the data's correlation less the model's.

    References:
        Decelle and Ricci-Tersenghi. Ising inverse problem: recovering the topology of the network. Slides.

    Examples:
        >>> data = Ising(Topology(5, [(1, 2, 3)]), 0.5).sample((2000,))
        >>> triplet_errors(data, fit(data)).triplet[0]
        (1, 2, 3)
    """
    import pandas as pd

    dataset, leaders = require_fit(fitted).read_one(data, weights), Leaders(require_count("count", count))
    if dataset.lags:
        raise ValueError("triplet_errors is for a fit without lags. Use find_interactions, or goodness_of_fit.")
    require_searchable(dataset, 3)
    conditionals, theta = fitted.conditionals.with_data(dataset), fitted.estimate.theta
    like = representative_rows(dataset).data
    tables = Simulation.of(conditionals.with_data(like).model(theta[0]), like, fitted.sampler).batches(
        _SIMULATED_TABLES
    )
    drawn = torch.cat([table.spins.flatten(0, 1).float() for table in tables])
    if dataset.is_incomplete:
        dataset = completed_at(conditionals, theta).data
    # With the model's rows weighted negatively, one weighted moment is the difference.
    centred = torch.cat([dataset.spins[0].float() - dataset.mean.float(), drawn - drawn.mean(0)]).T.contiguous()
    shares = torch.cat([dataset.weights[0] / dataset.size, drawn.new_full((len(drawn),), -1 / len(drawn))]).float()
    for prefix, later in prefixes(len(centred), 3):
        leaders.offer(prefix, later, (centred[later] * (centred[prefix] * shares)) @ centred[later].T)
    nodes = dataset.topology.nodes
    rows = [(tuple(nodes[node] for node in term), error) for error, term in leaders.ranked()]
    return pd.DataFrame(rows, columns=["triplet", "error"])
