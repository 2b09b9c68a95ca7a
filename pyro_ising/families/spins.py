"""Read users' tables as spins."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from pyro_ising.families.levels import CODINGS, Coding, Missing, as_level, blanked, read_levels, read_missing
from pyro_ising.families.refusals import Reading, refusal, refuse_tick_boxes
from pyro_ising.graphs.columns import Columns, Data, as_pandas, read_columns
from pyro_ising.graphs.topology import Topology, TopologyLike
from pyro_ising.utils.arguments import preview
from pyro_ising.utils.devices import common_device, delivered
from pyro_ising.utils.modes import callers_default_device, plain_modes
from pyro_ising.utils.tensors import as_real_tensors, holds, require_width

Given: TypeAlias = "Tensor | Mapping[Any, float | Tensor] | Data | None"


@dataclass(frozen=True)
class Spins(Columns):
    """A table read as spins.

    Attributes:
        values: Floats of ±1 in node order, NaN where missing.
        labels: The node of each column.
        coding: The values that were read as −1 and as +1. One that never occurs may be None.

    Examples:
        >>> read_spins([[2, 1]], positive=1).coding
        (2.0, 1)
    """

    coding: tuple[Hashable, Hashable]


def as_spins(
    data: Data, topology: TopologyLike | None = None, *, positive: Hashable = None, missing: Missing = None
) -> Tensor:
    """A float tensor of ±1 in node order, with NaN where a value is missing.

    One coding is inferred for the whole table, so a constant column is read like the others: ±1, 0/1, booleans,
    or yes/no and true/false in any letter case. Anything else is an error, and so are tick boxes that are 1 or blank.

    Args:
        data: A tensor, array, list, sparse matrix, frame or series, whose last axis is nodes. Frames and
            series may be those of pandas, polars or Arrow. A dimod `SampleSet` is a frame of its `record.sample`.
        topology: Gives the node order. A frame's columns, or a series' index, are matched to it by name,
            without any spaces around it.
        positive: The value that means +1, for a table with any other two values.
        missing: A value that means "not answered", or a list of them. Blank cells are missing in any case, and
            naming them, as `""` or NaN, says that they aren't unticked boxes.

    Examples:
        >>> as_spins([[0, 1], [1, None]])
        tensor([[-1.,  1.],
                [ 1., nan]])
        >>> as_spins([1, 2, 0], positive=1, missing=0)
        tensor([ 1., -1., nan])
    """
    return read_spins(data, topology, positive=positive, missing=missing).values


@plain_modes()
def read_spins(
    data: Data, topology: TopologyLike | None = None, *, positive: Hashable = None, missing: Missing = None
) -> Spins:
    """`as_spins`, with the labels and the coding.

    Examples:
        >>> import pandas as pd
        >>> table = read_spins(pd.DataFrame({"sad": ["Yes", "no"], "tired": ["no", "no"]}))
        >>> table.labels, table.coding
        (('sad', 'tired'), ('no', 'yes'))
    """
    cells, labels = read_columns(data, topology)
    up, unanswered = as_level(positive), read_missing(missing)
    if up is not None and up in unanswered:
        raise ValueError(f"positive={positive!r} is also in missing={missing!r}. It can't mean both.")
    # In a table that has been read already, −1 is an answer whatever the file's missing code was.
    codes, levels = read_levels(cells if isinstance(data, Columns) else blanked(cells, unanswered))
    table = Reading(data, cells, labels, codes, levels, up, unanswered)
    if (coding := _infer_coding(levels, up)) is None:
        raise refusal(table)
    dtype = torch.float64 if codes.dtype == torch.float64 else torch.get_default_dtype()
    is_positive = codes == levels.get(coding[1], torch.nan)
    values = torch.where(codes.isnan(), torch.nan, 2 * is_positive.to(dtype) - 1)
    # NaN in a tensor was put there by a program.
    if None not in unanswered and not isinstance(cells, Tensor):
        refuse_tick_boxes(table, values, coding)
    return Spins(values if isinstance(cells, Tensor) else delivered(values, callers_default_device()), labels, coding)


def read_given(given: Data, topology: Topology, like: Tensor) -> Tensor:
    """Spins to condition on as a tensor `(..., nodes)`, with NaN where free."""
    own = given.values() if isinstance(given, Mapping) else [given]
    like = delivered(like.new_empty(0), common_device(like, *(each for each in own if isinstance(each, Tensor))))
    if isinstance(given, Mapping):
        positions = torch.tensor([topology.index(label) for label in given], dtype=torch.long)
        values = torch.broadcast_tensors(*(as_real_tensors(given=value)[0].to(like) for value in given.values()))
        spins = like.new_full((*(values[0].shape if values else ()), topology.num_nodes), torch.nan)
        if values:
            spins[..., positions] = torch.stack(values, -1)
    elif hasattr(table := as_pandas(given), "to_numpy"):
        spins = as_spins(table, topology, missing=torch.nan).to(like)
    else:
        spins = as_real_tensors(given=given)[0].to(like)
    require_width("given", spins, topology.num_nodes)
    valid = (spins.abs() == 1) | spins.isnan()
    if holds(valid) is False:
        raise ValueError(
            f"given must hold -1, +1, or NaN for a free spin, but has {preview(spins[~valid].unique().tolist())}. "
            "Convert 0/1 data with as_spins."
        )
    return spins.detach()


def _infer_coding(levels: Collection[Hashable], positive: Hashable) -> Coding | None:
    if positive is None:
        return next((coding for coding in CODINGS if set(levels) <= set(coding)), None)
    others = [level for level in levels if level != positive]
    return None if len(others) > 1 else ((others[0] if others else None), positive)
