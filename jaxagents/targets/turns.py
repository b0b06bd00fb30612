"""Rows that are there but not `active`: a tool's token, or another player's move.

An active row and the inactive rows that follow it in its run make one *turn*. Within a turn,
nothing is discounted and nothing is estimated, so the ordinary equation just adds up its rewards.
Only the turn's last row keeps its `discount`, `lambda_` and `next_values`.
"""

import jax
import jax.numpy as jnp

from jaxagents._core import runs

_WITHIN_A_TURN = {"discount": 1, "lambda_": 1, "next_values": 0}


def as_turns(
    numbers: dict[str, jax.Array], active: jax.Array, goes_on: jax.Array
) -> dict[str, jax.Array]:
    """The numbers with which an equation gives, at each active row, the target of its turn."""
    within = goes_on & ~runs.following(active)
    changed = {
        name: jnp.where(within, neutral, numbers[name])
        for name, neutral in _WITHIN_A_TURN.items()
        if name in numbers
    }
    if "values" in numbers:
        changed["values"] = jnp.where(active, numbers["values"], 0)
    return numbers | changed


def in_a_turn(active: jax.Array, goes_on: jax.Array) -> jax.Array:
    """False for the rows before their run's first active row."""
    time = jax.lax.broadcasted_iota(jnp.int32, active.shape, 0)
    last_active = jax.lax.cummax(jnp.where(active, time, -1))
    return time - last_active <= runs.positions(active, goes_on)
