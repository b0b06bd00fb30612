"""The running total that a tracker or a scaler keeps for each lane and each entry of the reward."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxagents._core.errors import mistake, static_int
from jaxagents.history.steps import Steps, in_lanes


def no_totals(num_lanes: int, reward_shape: Sequence[int]) -> jax.Array:
    """`[num_lanes, *reward_shape]` zeros."""
    if not isinstance(reward_shape, Sequence):
        fix = "For three agents, pass (3,)."
        raise TypeError(mistake("reward_shape", "a tuple of ints", repr(reward_shape), fix))
    sizes = [static_int(size, "reward_shape") for size in reward_shape]
    return jnp.zeros((static_int(num_lanes, "num_lanes"), *sizes), float)


def rows_for(totals: jax.Array, steps: Steps) -> Steps:
    """Checked `[T, B]` steps, whose lanes and rewards are those that `totals` was made for."""
    rows = in_lanes(steps, len(totals))
    if (found := rows.reward.shape[2:]) != totals.shape[1:]:
        expected = f"shape {totals.shape[1:]} a step, as at init"
        raise ValueError(mistake("reward", expected, found, f"Pass init reward_shape={found}."))
    return rows
