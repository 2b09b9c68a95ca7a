"""Exact conversions to and from other conventions and tools.

Each `to_…` takes an `Ising`, or a result that has one as its `model`. Further keywords of a `from_…` go to `Ising`.
`to_matrix` and `to_networkx` also take a `KineticIsing`, and `bin_spikes` makes a series from spike times.
"""

from pyro_ising.interop.energies import from_dimod, to_dimod
from pyro_ising.interop.pairwise import from_networkx, to_matrix, to_networkx
from pyro_ising.interop.spike_times import bin_spikes
from pyro_ising.interop.spreadsheets import from_csv, to_csv
from pyro_ising.interop.tables import from_frame, to_frame
from pyro_ising.interop.zero_one import BinaryParameters, from_binary, from_binary_matrix, to_binary

__all__ = [
    "BinaryParameters",
    "bin_spikes",
    "from_binary",
    "from_binary_matrix",
    "from_csv",
    "from_dimod",
    "from_frame",
    "from_networkx",
    "to_binary",
    "to_csv",
    "to_dimod",
    "to_frame",
    "to_matrix",
    "to_networkx",
]
