"""How results look in a notebook."""

from __future__ import annotations

from html import escape
from typing import TYPE_CHECKING

from pyro_ising.utils.archive import Saveable

if TYPE_CHECKING:
    import pandas as pd

_MAX_ROWS = 30
_MAX_COLUMNS = 20


class Displayed(Saveable):
    """A result, which can be saved, and which a notebook shows as its `repr` above its `summary()`.

    It holds no state, because results are frozen and get pickled.
    """

    __slots__ = ()

    def summary(self) -> pd.DataFrame:
        raise NotImplementedError

    def _heading(self) -> str:
        """The text above the table. A result whose `repr` already lists its values gives less."""
        return repr(self)

    def _shown(self) -> pd.DataFrame:
        """The table. A result whose summary takes long to work out gives less."""
        return self.summary()

    def _repr_html_(self) -> str:
        heading = escape(self._heading()).replace("\n", "<br>")
        table = self._shown().to_html(
            max_rows=_MAX_ROWS, max_cols=_MAX_COLUMNS, float_format="{:.4g}".format, na_rep="", border=0, escape=True
        )
        # The classes stop MathJax 2 and 3 from reading a label's dollar signs as a formula.
        return f'<div class="tex2jax_ignore mathjax_ignore"><p>{heading}</p>\n{table}</div>'
