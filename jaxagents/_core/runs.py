"""The one notion of a boundary.

A run is a stretch of valid rows in one lane. It ends at a terminated or truncated row, before an
invalid or `is_first` row, or at the last row. Time is the first axis. NumPy flags stay on the
host, so that building a data set from episodes of many lengths compiles nothing.
"""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents._core.arrays import namespace
from jaxagents._core.meshes import on_any_mesh
from jaxagents._core.types import Array

A = TypeVar("A", bound=Array)


def following(x: A, by: int = 1) -> A:
    """Row `t` holds `x[t + by]`, and zero past the end."""
    return namespace(x).pad(x[by:], [(0, min(by, len(x)))] + [(0, 0)] * (x.ndim - 1))


def preceding(x: A, fill: Any = 0) -> A:
    """Row `t` holds `x[t - 1]`, and the first row `fill`."""
    xp = namespace(x, fill)
    return xp.concatenate([xp.full_like(x[:1], fill), x[:-1]])


def joins(valid: Array, done: Array, is_first: Array | None = None) -> Array:
    """`[T - 1, ...]`: whether each row and the next are in one run."""
    open_to_it = valid[1:] if is_first is None else valid[1:] & ~is_first[1:]
    return valid[:-1] & ~done[:-1] & open_to_it


def continues(valid: Array | None, done: Array, is_first: Array | None = None) -> Array:
    """The rows whose run goes on in the next row. Without `valid`, the end flags alone count."""
    if valid is None:
        return ~done & (_time(done) < len(done) - 1)
    joined = joins(valid, done, is_first)
    return namespace(joined).pad(joined, [(0, min(1, len(done)))] + [(0, 0)] * (done.ndim - 1))


def positions(valid: Array, goes_on: Array) -> Array:
    """Each row's index within its run, given `continues`; zero for an invalid row."""
    xp, time = namespace(valid, goes_on), _time(valid)
    return time - _running_max(xp.where(preceding(goes_on, False), 0, time))


@on_any_mesh
def numbers(valid: Array, starts: Array) -> Array:
    """Each row's run, counted from 0 lane after lane, given the runs' first rows; else -1."""
    xp = namespace(valid, starts)
    in_lane, counts = xp.cumsum(starts, 0, np.int32), starts.sum(0, np.int32, keepdims=True)
    in_earlier_lanes = xp.cumsum(counts, -1, np.int32) - counts
    return xp.where(valid, in_earlier_lanes + in_lane - 1, -1)


def episode_starts(valid: Array, done: Array, fresh: Any = True) -> Array:
    """Derives `is_first`: the next valid row after each valid `done` one.

    A lane's first valid row counts if the lane is `fresh`: no episode is under way in it.
    """
    xp = namespace(valid, done, fresh)
    # A valid row is marked 2t + done, so the running maximum is odd if the latest one was done.
    marks = xp.where(valid, 2 * _time(valid) + done.astype(np.int32), -1)
    latest = preceding(_running_max(marks), -1)
    return valid & xp.where(latest < 0, fresh, latest % 2 == 1)


def _time(like: Array) -> Array:
    time = namespace(like).arange(len(like), dtype=np.int32)
    return time.reshape(time.shape + (1,) * (like.ndim - 1))


def _running_max(x: Array) -> Array:
    return np.maximum.accumulate(x) if isinstance(x, np.ndarray) else jax.lax.cummax(jnp.asarray(x))
