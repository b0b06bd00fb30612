"""Steps for a person to look at: as a picture in text, and as a table."""

from typing import Any

import jax
import numpy as np

from jaxagents._core import runs
from jaxagents._core.draws import is_key
from jaxagents._core.runs import Flags
from jaxagents.history.fields import Fields

_LANES, _ROWS = 8, 80  # The most that a picture shows.
_LEGEND = "(> start, . step, X terminated, T truncated, _ filler or padding)"


def picture(flags: Flags) -> list[str]:
    """The counts, and a line for each of the first lanes, of `[T, B]` NumPy flags."""
    kinds = [~flags.valid, flags.terminated, flags.truncated, flags.is_first]
    marks = np.select(kinds, list("_XT>"), ".")
    (length, lanes), count = marks.shape, lambda mark: f"{np.count_nonzero(marks == mark):,}"
    lines = [f"{count('X')} terminated, {count('T')} truncated, {count('_')} invalid {_LEGEND}"]
    more = f" and {length - _ROWS:,} more" if length > _ROWS else ""
    lines += [f"lane {i}  {''.join(x)}{more}" for i, x in enumerate(marks[:_ROWS, :_LANES].T)]
    return lines + [f"and {lanes - _LANES:,} more lanes"] * (lanes > _LANES)


def table(fields: Fields, flags: Flags) -> dict[str, Any]:
    """The work of `Steps.table`, for `[T, B]` fields and their NumPy flags."""
    lane, time = np.nonzero(flags.valid.T)
    episode = runs.numbers(flags.valid, flags.starts)[time, lane]
    columns: dict[str, Any] = {"lane": lane, "time": time, "episode": episode}
    for name, tree in fields.items():
        for path, leaf in jax.tree.leaves_with_path(tree):
            rows = np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)[time, lane]
            rows = rows.astype(np.float32) if rows.dtype.kind == "V" else rows  # As bfloat16.
            label = ".".join([name, *(jax.tree_util.keystr((x,), simple=True) for x in path)])
            columns[label] = rows if rows.ndim == 1 else np.fromiter(rows, object, len(rows))
    return columns
