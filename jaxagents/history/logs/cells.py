"""A log's columns as NumPy arrays. A faulty cell is named by its column and row."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxagents._core.arrays import as_array, is_masked, to_numpy
from jaxagents._core.checks import STACK
from jaxagents._core.chunks import build, chunks, is_mapped, take
from jaxagents._core.errors import mistake, warn
from jaxagents._core.flags import as_flags

# Above this size, rounding to float32 can change a number by a thousandth or more.
_LARGE = 2.0**14


class Column:
    """The cells of one array, list or pandas column, as they were given."""

    def __init__(self, value: Any, name: str) -> None:
        self.name, self._headers = name, getattr(value, "columns", None)
        # A table's integer columns, which NumPy turns into floats if there is a float beside them.
        dtypes = [] if self._headers is None else getattr(value, "dtypes", [])
        self._is_integer = np.array([getattr(x, "kind", "") in ("i", "u") for x in dtypes] or False)
        if is_masked(value):
            value = np.where(value.mask, None, value.data)
        try:
            self.cells = to_numpy(value, name)
        except ValueError:  # Cells of several shapes, such as arrays and None.
            self.cells = np.fromiter(value, object)

    def __len__(self) -> int:
        return len(self.cells) if self.cells.ndim else 0

    def missing(self) -> Any:
        """`[N]`: the rows that hold nothing but None, NaN or pandas' NA."""
        return _missing(self.cells).all(tuple(range(1, self.cells.ndim)))

    def numbers(self, rows: np.ndarray | None = None, allow_nan: bool = True) -> np.ndarray:
        """These rows, by default all, in the dtype that JAX would give them."""
        cells = self._unpacked(take(self.cells, rows), rows, allow_nan)
        if is_mapped(cells) and as_array(np.zeros(0, cells.dtype), self.name).dtype != cells.dtype:
            numbers = build(cells, len(cells), lambda part: as_array(cells[part], self.name))
        else:
            numbers = np.asarray(as_array(cells, self.name))
        is_narrowed = cells.dtype == np.float64 and numbers.dtype == np.float32 and cells.ndim
        if is_narrowed and (place := first_rounded_id(cells, numbers, self._is_integer)):
            warn(rounding_mistake(self._at(place, rows), cells[place]))
        return numbers

    def flags(self, rows: np.ndarray | None = None) -> np.ndarray:
        """These rows as `[N]` booleans."""
        numbers = as_vector(self.numbers(rows, allow_nan=False), self.name)
        return np.asarray(as_flags(numbers, self.name))

    def flags_or_blanks(self) -> np.ndarray:
        """`[N]` booleans, False where a cell is missing."""
        flags = ~self.missing()
        flags[flags] = self.flags(np.flatnonzero(flags))
        return flags

    def warn_of_nan(self, numbers: np.ndarray, rows: np.ndarray | None) -> None:
        """Warns if the result of `numbers(rows)` holds a NaN."""
        parts = chunks(numbers, len(numbers) * (numbers.dtype.kind not in "biu"))
        counts = [(part, np.count_nonzero(_missing(numbers[part]))) for part in parts]
        if total := sum(count for _, count in counts):
            part = next(part for part, count in counts if count)
            rows = np.arange(len(numbers)) if rows is None else rows
            subject = self._first(_missing(numbers[part]), rows[part])
            warn(mistake(subject, "a number", f"NaN ({total:,} missing in all)", _FILL))

    def _unpacked(self, cells: np.ndarray, rows: np.ndarray | None, allow_nan: bool) -> np.ndarray:
        """Checked cells as one array. pandas keeps arrays, and mixed types, as objects."""
        if (cells.dtype == object or not allow_nan) and cells.ndim:
            gaps = _missing(cells, nan=not allow_nan)
            if gaps.any():
                found = f"{cells[gaps][0]}, a missing one"
                raise ValueError(mistake(self._first(gaps, rows), "a value", found, _FILL))
        if cells.dtype.kind in "OSUT" and cells.ndim:
            self._refuse_text(cells, rows)
        if cells.dtype != object:
            return cells
        if cells.size and isinstance(cells.flat[0], Mapping):
            raise TypeError(mistake(self.name, "numbers", "dicts", f"As a list, {STACK}"))
        try:
            inner = np.array(cells.tolist())
        except ValueError as error:
            due = "cells of one shape"
            raise ValueError(mistake(self.name, due, "several", "Pad them.")) from error
        # A matrix from Parquet is an array of arrays, so each axis takes a round of its own.
        return self._unpacked(inner, rows, allow_nan) if inner.ndim > cells.ndim else inner

    def _refuse_text(self, cells: np.ndarray, rows: np.ndarray | None) -> None:
        is_text = np.vectorize(lambda cell: isinstance(cell, str | bytes), [bool])(cells)
        if is_text.any():
            # One word makes a whole column of a CSV file text, so look for that word.
            words = is_text.copy()
            words[is_text] = [not _is_numeral(cell) for cell in cells[is_text]]
            wrong = words if words.any() else is_text
            found = f"the text {cells[wrong].tolist()[0]!r}"
            fix = "Correct the cell, or encode the column as numbers."
            raise TypeError(mistake(self._first(wrong, rows), "numbers", found, fix))

    def _first(self, gaps: np.ndarray, rows: np.ndarray | None) -> str:
        return self._at(np.unravel_index(gaps.argmax(), gaps.shape), rows)

    def _at(self, place: tuple[Any, ...], rows: np.ndarray | None) -> str:
        row, *within = place
        header = "" if self._headers is None else f"[{self._headers[within[0]]!r}]"
        return f"{self.name}{header} at row {row if rows is None else rows[row]}"


_FILL = (
    "Fill the cell or drop the row. If each episode's last row holds only its final "
    "observation, pass includes_final_observation=True."
)


def first_rounded_id(wide: np.ndarray, narrow: np.ndarray, is_integer: Any = False) -> Any:
    """The index of the first id or time stamp that float32 has changed, or None.

    An id is a whole number, and a time stamp moves little from row to row, for its size. To any
    other number, rounding is harmless.
    """
    if not any((np.abs(narrow[part]) > _LARGE).any() for part in chunks(narrow, len(narrow))):
        return None
    # For each feature: whether all its values are whole, how often it changes from row to row, how
    # many of those changes rounding alters by over a thousandth, and its first rounded row.
    is_whole, changes, blurred, first = True, 0, 0, np.full(wide.shape[1:], len(wide))
    for part in chunks(wide, len(wide), narrow):
        start = max(part.start - 1, 0)  # One row earlier, so that no change is missed.
        x = np.nan_to_num(wide[start : part.stop], posinf=0, neginf=0)
        error = np.where(np.abs(x) > _LARGE, np.abs(x - narrow[start : part.stop]), 0)
        is_whole &= ((x == np.floor(x)) & (np.abs(x) <= 2**53)).all(0)
        change = np.abs(np.diff(x, axis=0))
        changes += (change > 0).sum(0)
        blurred += ((change > 0) & (error[1:] > change / 1000)).sum(0)
        first = np.where(error.any(0), np.minimum(first, start + (error > 0).argmax(0)), first)
    first = np.where(is_integer | is_whole | (2 * blurred > changes), first, len(wide))
    feature = np.unravel_index(first.argmin(), first.shape)
    return (int(first[feature]), *feature) if first[feature] < len(wide) else None


def rounding_mistake(subject: str, value: float) -> str:
    found = f"{value}, which becomes {float(np.float32(value))}"
    fix = (
        "Count a time stamp from the first one, and number ids from 0. If rounding does no harm, "
        "cast the column to float32 yourself."
    )
    return mistake(subject, "a number that float32 holds", found, fix)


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


def _is_numeral(text: Any) -> bool:
    try:
        float(text)
    except ValueError:
        return text in ("True", "False", "TRUE", "FALSE", "true", "false")
    return True


def _missing(cells: np.ndarray, nan: bool = True) -> np.ndarray:
    if cells.dtype == object:
        return np.vectorize(is_missing, [bool])(cells, nan)
    if nan and jnp.issubdtype(cells.dtype, jnp.inexact):
        return np.isnan(cells)
    return np.broadcast_to(False, cells.shape)
