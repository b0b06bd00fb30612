"""Random keys as users give them, and uniform integers drawn from them."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents._core.devices import dispatch
from jaxagents._core.errors import mistake
from jaxagents._core.unstable import philox_bits


def is_key(value: Any) -> bool:
    """Whether `value` is an array of typed keys."""
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def as_key(key: Any, name: str) -> jax.Array:
    """Returns one typed key, given a typed or a raw one."""
    fix = "Make one with jax.random.key(seed), and use jax.vmap for several."
    if isinstance(key, jax.Array | np.ndarray) and key.dtype == np.uint32 and key.ndim:
        key = jax.random.wrap_key_data(jnp.asarray(key))
    if not is_key(key):
        raise TypeError(mistake(name, "a random key", repr(key), fix))
    if key.shape:
        raise ValueError(mistake(name, "one key", f"keys of shape {key.shape}", fix))
    return key


def uniform_below(key: jax.Array, limit: jax.Array, count: int) -> jax.Array:
    """`count` uint32s in `[0, limit)`; `limit` is a scalar, or one for each.

    It is quicker than `randint`, and has none of its bias on long spans. Two random words make a
    64-bit fraction, and the whole part of `limit` times that is the draw. On a CPU the words come
    from Philox, which is one kernel there, while JAX's default generator is a loop. Resumed runs
    depend on these exact draws.
    """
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
