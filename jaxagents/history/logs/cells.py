"""A log's columns as NumPy arrays. A cell that is missing is named by its column and row."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxagents._core.arrays import as_array, is_masked
from jaxagents._core.checks import STACK
from jaxagents._core.errors import mistake, warn
from jaxagents._core.flags import as_flags


class Column:
    """The cells of one array, list or pandas column, as they were given."""

    def __init__(self, value: Any, name: str) -> None:
        self.name, self._headers = name, getattr(value, "columns", None)
        if is_masked(value):
            value = np.where(value.mask, None, value.data)
        try:
            self.cells = np.asarray(value)
        except ValueError:  # Cells of several shapes, such as arrays and None.
            self.cells = np.fromiter(value, object)

    def __len__(self) -> int:
        return len(self.cells) if self.cells.ndim else 0

    def missing(self) -> Any:
        """`[N]`: the rows that hold nothing but None, NaN or pandas' NA."""
        return _missing(self.cells).all(tuple(range(1, self.cells.ndim)))

    def numbers(self, rows: np.ndarray | None = None, allow_nan: bool = True) -> np.ndarray:
        """These rows, by default all, in the dtype that JAX would give them."""
        cells = self.cells if rows is None else self.cells[rows]
        if (cells.dtype == object or not allow_nan) and cells.ndim:
            gaps = _missing(cells, nan=not allow_nan)
            if gaps.any():
                found = f"{cells[gaps][0]}, a missing one"
                raise ValueError(mistake(self._first(gaps, rows), "a value", found, _FILL))
        if cells.dtype == object:  # pandas keeps arrays, and mixed types, as one object a cell.
            if cells.size and isinstance(cells.flat[0], Mapping):
                raise TypeError(mistake(self.name, "numbers", "dicts", f"As a list, {STACK}"))
            try:
                cells = np.array(cells.tolist())
            except ValueError as error:
                due = "cells of one shape"
                raise ValueError(mistake(self.name, due, "several", "Pad them.")) from error
        return np.asarray(as_array(cells, self.name))

    def flags(self, rows: np.ndarray | None = None) -> np.ndarray:
        """These rows as `[N]` booleans."""
        numbers = as_vector(self.numbers(rows, allow_nan=False), self.name)
        return np.asarray(as_flags(numbers, self.name))

    def warn_of_nan(self, numbers: np.ndarray, rows: np.ndarray | None) -> None:
        """Warns if the result of `numbers(rows)` holds a NaN."""
        if (gaps := _missing(numbers)).any():
            found = f"NaN ({gaps.sum():,} missing in all)"
            warn(mistake(self._first(gaps, rows), "a number", found, _FILL))

    def _first(self, gaps: np.ndarray, rows: np.ndarray | None) -> str:
        row, *within = np.unravel_index(gaps.argmax(), gaps.shape)
        header = "" if self._headers is None else f"[{self._headers[within[0]]!r}]"
        return f"{self.name}{header} at row {row if rows is None else rows[row]}"


_FILL = (
    "Fill the cell or drop the row. If each episode's last row holds only its final "
    "observation, pass includes_final_observation=True."
)


def as_vector(array: np.ndarray, name: str) -> np.ndarray:
    """`[N]`, given `[N]` or `[N, 1]`."""
    if array.ndim == 0 or array.shape[1:] not in ((), (1,)):
        raise ValueError(mistake(name, "shape [N] or [N, 1]", array.shape, "Pass one column."))
    return array.reshape(len(array))


def is_missing(cell: Any, nan: bool = True) -> bool:
    """Whether `cell` is None, pandas' NA or, with `nan`, a NaN."""
    if isinstance(cell, float | np.floating):
        return nan and bool(np.isnan(cell))
    return cell is None or type(cell).__name__ in ("NAType", "NaTType") or is_masked(cell)


def _missing(cells: np.ndarray, nan: bool = True) -> np.ndarray:
    if cells.dtype == object:
        return np.vectorize(is_missing, [bool])(cells, nan)
    if nan and jnp.issubdtype(cells.dtype, jnp.inexact):
        return np.isnan(cells)
    return np.broadcast_to(False, cells.shape)
