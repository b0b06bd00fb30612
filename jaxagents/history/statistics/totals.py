"""Totals that stay right however long a run goes on."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents._core.arrays import namespace
from jaxagents._core.errors import mistake, static_int
from jaxagents._core.masking import mask, spread
from jaxagents._core.runs import preceding
from jaxagents._core.types import PyTree
from jaxagents.history.steps import Steps, in_lanes
from jaxagents.targets.recurrence import Link, solve_forwards


class Sum(NamedTuple):
    """Kahan's compensated sum, of arrays or pytrees of them.

    Late in a run, an amount is smaller than the gap between two floats, and a plain sum drops it.
    Here what rounding `lost` is kept, and goes in again with the next amount.
    """

    value: PyTree
    lost: PyTree

    @classmethod
    def of(cls, start: PyTree) -> Sum:
        """A sum that goes on from `start`, which may be one already."""
        if isinstance(start, Sum):
            return start
        return cls(start, jax.tree.map(lambda x: namespace(x).zeros_like(x), start))

    def add(self, amount: PyTree) -> Sum:
        amount = jax.tree.map(operator.add, amount, self.lost)
        total = jax.tree.map(operator.add, self.value, amount)
        return Sum(total, jax.tree.map(_lost, self.value, amount, total))


def _lost(before: Any, amount: Any, total: Any) -> Any:
    xp = namespace(total)
    with np.errstate(invalid="ignore"):  # An infinite total stays infinite, and loses nothing.
        return xp.where(xp.isfinite(total), amount - (total - before), 0)


def no_totals(num_lanes: int, reward_shape: Sequence[int]) -> Sum:
    """`[num_lanes, *reward_shape]` zeros."""
    if not isinstance(reward_shape, Sequence):
        fix = "For three agents, pass (3,)."
        raise TypeError(mistake("reward_shape", "a tuple of ints", repr(reward_shape), fix))
    sizes = [static_int(size, "reward_shape") for size in reward_shape]
    return Sum.of(jnp.zeros((static_int(num_lanes, "num_lanes"), *sizes), float))


def rows_for(totals: Sum, steps: Steps) -> Steps:
    """Checked `[T, B]` steps, whose lanes and rewards are those that `totals` was made for."""
    lanes, *reward_shape = totals.value.shape
    rows = in_lanes(steps, lanes)
    if (found := rows.reward.shape[2:]) != tuple(reward_shape):
        expected = f"shape {tuple(reward_shape)} a step, as at init"
        raise ValueError(mistake("reward", expected, found, f"Pass init reward_shape={found}."))
    return rows


def carried_into(afresh: jax.Array, before: PyTree) -> PyTree:
    """`[T, B, ...]`: each lane's `before`, in the rows until it starts `afresh`, and then zeros."""
    time = jnp.arange(len(afresh))[:, None]
    carries_on = time < jnp.where(afresh, time, len(afresh)).min(0, keepdims=True)
    return mask(carries_on, jax.tree.map(lambda x: x[None], before))


def running_sum(x: jax.Array, afresh: jax.Array, decay: Any = 1) -> jax.Array:
    """`y[t] = decay * y[t - 1] + x[t]`, from zero in the first row and wherever `afresh`."""
    goes_on = spread(~afresh & preceding(jnp.ones_like(afresh), False), x.shape)
    link = Link(x, jnp.asarray(decay, x.dtype), goes_on)
    if x.shape[1:] == (1,):  # XLA vectorises along the last axis.
        link = link.map(jnp.ravel)
    # In blocks of blocks on any device. Added one by one, a million float32s are off by 1%.
    return solve_forwards(link, "parallel").reshape(x.shape)
