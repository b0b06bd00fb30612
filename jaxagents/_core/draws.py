"""Uniform integers, quicker than `randint` and without its bias on long spans.

Two random words make a 64-bit fraction, and the whole part of `limit` times that is the draw. On a
CPU the words come from Philox, which is one kernel there, while JAX's default generator is a loop.
Resumed runs depend on these exact draws.
"""

from functools import partial

import jax
import jax.numpy as jnp

from jaxagents._core.methods import dispatch
from jaxagents._core.unstable import philox_bits


def uniform_below(key: jax.Array, limit: jax.Array, count: int) -> jax.Array:
    """`count` uint32s in `[0, limit)`; `limit` is a scalar, or one for each."""
    default = partial(jax.random.bits, shape=(2, count), dtype=jnp.uint32)
    high, low = dispatch("auto", partial(philox_bits, shape=(2, count)), default, key)
    limit = jnp.asarray(limit).astype(jnp.uint32)
    middle = high * limit
    carry = middle + _high_word(low, limit) < middle
    return _high_word(high, limit) + carry.astype(jnp.uint32)


def _high_word(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a * b >> 32`. XLA fails on `lax.mulhi` in shard_map."""
    a0, a1, b0, b1 = a & 0xFFFF, a >> 16, b & 0xFFFF, b >> 16
    cross = a1 * b0 + (a0 * b0 >> 16)
    return a1 * b1 + (cross >> 16) + ((a0 * b1 + (cross & 0xFFFF)) >> 16)
