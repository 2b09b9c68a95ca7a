"""Match the columns of a user's table to a topology's nodes."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from pyro_ising.graphs.topology import Label, Topology, TopologyLike, as_topology
from pyro_ising.utils.arguments import preview
from pyro_ising.utils.threads import protect_forked_children

if TYPE_CHECKING:
    import pandas as pd

# A tensor, an array, nested lists, a SciPy sparse matrix, or a frame or series of pandas, polars or Arrow.
Data: TypeAlias = Any


@dataclass(frozen=True)
class Columns:
    """A table that has been read already: its values in node order, and the node of each column."""

    values: Tensor
    labels: tuple[Label, ...]


def read_columns(data: Data, topology: TopologyLike | None) -> tuple[Tensor | NDArray[Any], tuple[Label, ...]]:
    """The cells as they were given, in node order, and the node of each column."""
    protect_forked_children()
    cells, labels = _unpack(data)
    if cells.ndim == 0 or 0 in cells.shape:
        raise ValueError(f"data must have nodes on its last axis and some rows, got shape {tuple(cells.shape)}.")
    if labels is not None:
        labels = Topology(map(_trimmed, labels), []).nodes  # which refuses repeats
    if topology is not None:
        topology = as_topology(topology)
        if labels is not None and (order := match_labels("data", labels, topology)) is not None:
            cells = cells[..., order]
        if cells.shape[-1] != topology.num_nodes:
            raise ValueError(
                f"data has shape {tuple(cells.shape)}, but its last axis must be the {topology.num_nodes} nodes. "
                "Rows are observations and columns are nodes."
            )
        labels = topology.nodes
    labels = tuple(range(cells.shape[-1])) if labels is None else labels
    return cells, labels


def as_pandas(data: Data) -> Data:
    """A polars or Arrow table or column, or a dimod `SampleSet`, as a pandas one, and anything else as it is.

    Those libraries have no index, so the result's only numbers the rows.
    """
    if is_sample_set(data):
        import pandas as pd

        return pd.DataFrame(data.record.sample, columns=pd.Index(list(data.variables), tupleize_cols=False))
    if not {kind.__module__.partition(".")[0] for kind in type(data).__mro__} & {"polars", "pyarrow"}:
        return data
    import narwhals as nw
    import pandas as pd

    # narwhals takes Arrow's data in their chunked forms alone.
    if (arrow := nw.dependencies.get_pyarrow()) and isinstance(data, arrow.Array | arrow.RecordBatch):
        data = arrow.chunked_array([data]) if isinstance(data, arrow.Array) else arrow.table(data)
    table = nw.from_native(data, eager_only=True, allow_series=True, pass_through=True)

    def cells(column: nw.Series[Any]) -> Any:
        # polars' own to_pandas needs pyarrow, and Arrow's to_numpy gives a missing category some other's value.
        return column.to_list() if column.dtype == nw.Categorical else column.to_numpy()

    if isinstance(table, nw.DataFrame):
        return pd.DataFrame({name: cells(table[name]) for name in table.columns})
    return pd.Series(cells(table), name=table.name or None) if isinstance(table, nw.Series) else data


def is_sample_set(data: Data) -> bool:
    return "dimod" in sys.modules and isinstance(data, sys.modules["dimod"].SampleSet)


def occurrences(data: Data) -> Data:
    """How often each row was seen, if the table itself counts some more than once."""
    is_counted = is_sample_set(data) and (data.record.num_occurrences != 1).any()
    return data.record.num_occurrences if is_counted else None


def typed_labels(data: Data, labels: Iterable[Label]) -> list[Label]:
    """These labels as a frame's own header has them, spaces included."""
    typed = {_trimmed(label): label for label in getattr(as_pandas(data), "columns", ())}
    return [typed.get(_trimmed(label), label) for label in labels]


def match_labels(name: str, labels: tuple[Label, ...], topology: Topology) -> list[int] | None:
    """The column of each node, or None if the columns are in order or carry no names."""
    if labels == topology.nodes:
        return None
    nodes = dict.fromkeys(topology.nodes)
    if nodes.keys() != set(labels):
        labels, nodes = tuple(map(_trimmed, labels)), dict.fromkeys(map(_trimmed, nodes))
    columns = {label: position for position, label in enumerate(labels)}
    missing = [node for node in nodes if node not in columns]
    extra = [label for label in labels if label not in nodes]
    if not missing and not extra:
        return [columns[node] for node in nodes]
    # pandas numbers columns that have no names. If some of the numbers are nodes, it is anyone's guess.
    if labels == tuple(range(len(labels))) and len(extra) == len(labels):
        return None
    if all(isinstance(node, tuple) and len(node) == 2 and node[0] in columns for node in nodes):
        raise ValueError(f"The topology's nodes are {name}'s labels with a lag. For a time series, pass lags=.")
    problems = [f"lacks the nodes {preview(missing)}"] * bool(missing)
    problems += [f"has {preview(extra)}, which the topology doesn't"] * bool(extra)
    raise ValueError(
        f"{name} {' and '.join(problems)}. Labels are matched by name: select or rename them, "
        f"or pass {name}.to_numpy() to match by position."
    )


def _unpack(data: Data) -> tuple[Tensor | NDArray[Any], tuple[Label, ...] | None]:
    if isinstance(data, Columns):
        return data.values, data.labels
    if isinstance(data, Tensor):
        return data.detach().to_dense(), None
    if isinstance(data, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(data), np.array(None), data.data), None
    if isinstance(data, np.ndarray):
        return np.asarray(data), None
    import pandas as pd

    data = as_pandas(data)
    if isinstance(data, Mapping):
        data = pd.DataFrame(data) if any(np.ndim(column) for column in data.values()) else pd.Series(data)
    if isinstance(data, pd.DataFrame):
        data = _without_padding(data)
    if isinstance(data, pd.DataFrame | pd.Series):
        return data.to_numpy(), tuple(data.axes[-1].tolist())
    if hasattr(data, "toarray"):  # SciPy's sparse matrices
        return data.toarray(), None
    if isinstance(data, list | tuple):
        try:
            cells = np.array(data)
        except ValueError as error:
            raise ValueError("data has rows of different lengths. Write None for a missing value.") from error
        # Python's floats have no precision of their own to keep.
        return cells.astype(np.float32) if cells.dtype == np.float64 else cells, None
    raise TypeError(
        f"data must be a tensor, an array, a list, a sparse matrix, a frame or a series, got {type(data).__name__}. "
        "Read files with pandas first."
    )


def _without_padding(frame: pd.DataFrame) -> pd.DataFrame:
    """Separators at the end of a file's lines make columns with neither a name nor a value."""
    while frame.shape[1] > 1 and is_unnamed(frame.columns[-1]) and frame.iloc[:, -1].isna().all():
        frame = frame.iloc[:, :-1]
    # Where the header lacks that separator, pandas takes the first column for an index, and the names slip by one.
    index = frame.index
    has_answers_as_index = index.name is None and len(index) > 4 and not index[:5].is_unique
    if has_answers_as_index and index.dropna().nunique() <= 2 and frame.size and frame.iloc[:, -1].isna().all():
        raise ValueError(
            f"data has answers in its index, and nothing in its last column, {frame.columns[-1]!r}. A separator at the "
            "end of each row has shifted the columns' names. Read the file with index_col=False."
        )
    return frame


def is_unnamed(label: Label) -> bool:
    """Whether a file's header had no name for this column."""
    return isinstance(label, str) and bool(re.fullmatch(r"Unnamed: \d+|\s*", label))


def _trimmed(label: Label) -> Label:
    """Spaces around a header come from how a file was typed, and aren't part of the name."""
    return label.strip() if isinstance(label, str) else label
