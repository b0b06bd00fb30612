"""The one notion of a boundary.

A run is a stretch of valid rows in one lane. It ends at a terminated or truncated row, before an
invalid or `is_first` row, or at the last row. Time is the first axis. NumPy flags stay on the
host, so that building a data set from episodes of many lengths compiles nothing.
"""

from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents._core.arrays import namespace
from jaxagents._core.devices import on_any_mesh
from jaxagents._core.types import Array

A = TypeVar("A", bound=Array)


def following(x: A, by: int = 1) -> A:
    """Row `t` holds `x[t + by]`, and zero past the end."""
    return namespace(x).pad(x[by:], [(0, min(by, len(x)))] + [(0, 0)] * (x.ndim - 1))


def preceding(x: A, fill: Any = 0) -> A:
    """Row `t` holds `x[t - 1]`, and the first row `fill`."""
    xp = namespace(x, fill)
    return xp.concatenate([xp.full_like(x[:1], fill), x[:-1]])


class Flags(NamedTuple):
    """The boundaries of `[T, ...]` rows, as booleans of one shape. `Steps` describes each."""

    terminated: Any
    truncated: Any
    valid: Any  # None means that every row is valid. Only `done` and `goes_on` allow that.
    is_first: Any = None  # None unless it was given. See `with_is_first`.

    @property
    def done(self) -> Any:
        """The rows that end an episode, in either way."""
        return self.terminated | self.truncated

    @property
    def goes_on(self) -> Any:
        """The rows whose run goes on in the next row."""
        length, *lanes = self.terminated.shape
        if self.valid is None:
            return ~self.done & (_time(self.terminated) < length - 1)
        joined = self._joined()
        return namespace(joined).pad(joined, [(0, min(1, length))] + [(0, 0)] * len(lanes))

    @property
    def starts(self) -> Any:
        """The first row of each run."""
        return self.valid & ~preceding(self.goes_on, False)

    @property
    def interrupted(self) -> Any:
        """The last row of each run that did not terminate."""
        return self.valid & ~self.terminated & ~self.goes_on

    def in_run_of(self, row: int) -> jax.Array:
        """Which rows of `[T, B]` flags are in the same run as `row`."""
        joined, length = self._joined(), len(self.valid)
        time = jnp.arange(length, dtype=jnp.int32)[:, None]
        first = jnp.where(joined[:row], 0, time[1 : row + 1]).max(0, initial=0)
        last = jnp.where(joined[row:], length, time[row:-1]).min(0, initial=length)
        return (first[None] <= time) & (time <= jnp.where(self.valid[row], last, -1)[None])

    def with_is_first(self, idle: Any = True) -> "Flags":
        """Unless `is_first` was given, derives it: the next valid row after each valid `done` one.

        A lane's first valid row counts if the lane is `idle`: no episode is under way in it.
        """
        if self.is_first is not None:
            return self
        valid, done = self.valid, self.done
        xp = namespace(valid, done, idle)
        # A valid row's code is 2t + done, so the running maximum is odd if the latest one was done.
        codes = xp.where(valid, 2 * _time(valid) + done.astype(np.int32), -1)
        latest = preceding(_running_max(codes), -1)
        return self._replace(is_first=valid & xp.where(latest < 0, idle, latest % 2 == 1))

    def with_ends_marked(self) -> "Flags":
        """Marks each interrupted end truncated, so that runs stay apart wherever they are moved."""
        return self.with_is_first()._replace(truncated=self.truncated | self.interrupted)

    def _joined(self) -> Any:
        """`[T - 1, ...]`: whether each row and the next are in one run."""
        # Only a given `is_first` can end a run. A derived one follows an end or an invalid row.
        valid, is_first = self.valid, self.is_first
        may_join = valid[1:] if is_first is None else valid[1:] & ~is_first[1:]
        return valid[:-1] & ~self.done[:-1] & may_join


def positions(valid: Array, goes_on: Array) -> Array:
    """Each row's index within its run, given `goes_on`; zero for an invalid row."""
    xp, time = namespace(valid, goes_on), _time(valid)
    return time - _running_max(xp.where(preceding(goes_on, False), 0, time))


@on_any_mesh
def numbers(valid: Array, starts: Array) -> Array:
    """The number of each row's run, from 0 and lane after lane; -1 for an invalid row."""
    xp = namespace(valid, starts)
    in_lane, counts = xp.cumsum(starts, 0, np.int32), starts.sum(0, np.int32, keepdims=True)
    in_earlier_lanes = xp.cumsum(counts, -1, np.int32) - counts
    return xp.where(valid, in_earlier_lanes + in_lane - 1, -1)


def _time(like: Array) -> Array:
    time = namespace(like).arange(len(like), dtype=np.int32)
    return time.reshape(time.shape + (1,) * (like.ndim - 1))


def _running_max(x: Array) -> Array:
    return np.maximum.accumulate(x) if isinstance(x, np.ndarray) else jax.lax.cummax(jnp.asarray(x))
