"""A random order of rows, about ten times faster on a CPU than `jax.random.permutation`.

JAX shuffles by sorting random numbers, which suits accelerators, but XLA sorts slowly on a CPU.
There we use the inside-out shuffle of Fisher and Yates, which takes linear time: each `i` in turn
takes a random place up to `i`, and the number that was there moves to place `i`.

A resumed run depends on the exact order that a key gives, so the draws must never change.
"""

from functools import partial
from typing import Any

import chex
import jax
import jax.numpy as jnp

from jaxagents._core.draws import uniform_below
from jaxagents._core.methods import dispatch
from jaxagents._core.unstable import mapped_in_turn, vary_alike


def permutation(key: jax.Array, size: int) -> jax.Array:
    """A uniformly random order of `range(size)`, as `[size]` int32."""
    if size < 2:
        return jnp.arange(size, dtype=jnp.int32)
    return dispatch("auto", partial(_by_swapping, size), partial(_by_sorting, size), key)


def _by_sorting(size: int, key: jax.Array) -> jax.Array:
    return jax.random.permutation(*vary_alike((key, jnp.arange(size, dtype=jnp.int32))))


def _by_swapping(size: int, key: jax.Array) -> jax.Array:
    return _insert(uniform_below(key, jnp.arange(1, size + 1), size))


# Under a plain `vmap` the loop's scalar updates would become scatters, which are far slower.
@mapped_in_turn
def _insert(places: jax.Array) -> jax.Array:
    """Puts each `i` at `places[i] <= i`, and moves what was there to `i`."""
    chex.assert_rank(places, 1)
    read = partial(jax.lax.dynamic_index_in_dim, keepdims=False)

    def step(carry: Any, _: None) -> tuple[Any, None]:
        i, order, displaced = carry
        order = jax.lax.dynamic_update_index_in_dim(order, displaced, i, 0)
        order = jax.lax.dynamic_update_index_in_dim(order, i.astype(jnp.int32), read(places, i), 0)
        # Read for the next step after the writes: a read before them makes XLA copy `order`.
        return (i + 1, order, read(order, read(places, i + 1))), None

    start = jnp.uint32(0), jnp.zeros_like(places, jnp.int32), jnp.zeros_like(places, jnp.int32, ())
    return jax.lax.scan(step, start, length=len(places))[0][1]
