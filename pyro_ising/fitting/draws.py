"""What a posterior and a bootstrap have in common: many values of one design's parameters."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Self

from torch import Tensor

from pyro_ising.estimation.covariance import central_interval
from pyro_ising.fitting.parameter_result import ParameterResult
from pyro_ising.utils.modes import on_demand, plain_modes

if TYPE_CHECKING:
    import pandas as pd


class ParameterDraws(ParameterResult):
    @property
    def _draws(self) -> Tensor:
        """`(draws, size)`."""
        raise NotImplementedError

    @plain_modes()
    def _to_save(self, with_rows: bool) -> Self:
        saved = copy.copy(self)
        vars(saved).update(data=self.data.to_save(with_rows))
        return saved

    @on_demand
    def coupling(self) -> Tensor:
        """`(draws, terms)`."""
        return self.data.as_result(self.design.coupling(self._draws))

    @on_demand
    def field(self) -> Tensor:
        """`(draws, nodes)`, or `(draws, rows, nodes)` with covariates about rows."""
        return self._field_of(self._draws)

    @property
    def slopes(self) -> Tensor:
        """The field's change per unit of each covariate: `(draws, covariates, nodes)`, with 1 for nodes if shared."""
        coefficients = self.design.field_coefficients(self.design.in_raw_units(self._draws))
        return self.data.as_result(coefficients[:, int(self.design.has_intercept) :])

    @on_demand
    def _names(self) -> list[str]:
        return [self._label(at) for at in range(self.design.size)]

    def _table(self, before: dict[str, Tensor], after: dict[str, Tensor]) -> pd.DataFrame:
        """Each parameter's spread, between other columns. One that is only as long as the couplings ends in NaN."""
        import pandas as pd

        draws = self.design.in_raw_units(self._draws)
        low, high = central_interval(draws)
        columns = {**before, "sd": draws.std(0), "2.5%": low, "97.5%": high, **after}
        table = pd.DataFrame({name: pd.Series(values.cpu().numpy()) for name, values in columns.items()})
        return table.set_axis(pd.Index(self._names, name="parameter"))

    def _field_of(self, theta: Tensor) -> Tensor:
        design, series = self.design, self.data.series
        field = design.field(theta, design.features_of(series)) if series else self.conditionals.field(theta)
        return self.data.as_result(field if self.data.has_fields_by_row else field[..., 0, :])
