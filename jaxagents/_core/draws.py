"""Random keys, and uniform integers without the cost or the bias of `randint` on long spans."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import sequential_vmap

from jaxagents._core.errors import mistake
from jaxagents._core.loops import vary_alike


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


def below(key: jax.Array, limit: jax.Array, count: int) -> jax.Array:
    """`count` uint32s in `[0, limit)`; `limit` is a scalar, or one for each."""
    high, low = lax.platform_dependent(
        key,
        cpu=partial(_philox, shape=(2, count)),
        default=partial(jax.random.bits, shape=(2, count), dtype=jnp.uint32),
    )
    # The whole part of `limit` times a 64-bit fraction.
    limit = jnp.asarray(limit).astype(jnp.uint32)
    middle = high * limit
    carry = middle + _high_word(low, limit) < middle
    return _high_word(high, limit) + carry.astype(jnp.uint32)


def _philox(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """One kernel on a CPU, where JAX's default is a loop. JAX's own Philox fails in shard_map."""

    @sequential_vmap  # Its own batching rule would ignore all seeds but the first.
    def bits(seed: jax.Array) -> jax.Array:
        drawn = lax.rng_bit_generator(seed, shape, jnp.uint32, lax.RandomAlgorithm.RNG_PHILOX)[1]
        return vary_alike((drawn, seed))[0]

    return bits(jnp.resize(jax.random.key_data(key), (4,)))


def _high_word(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a * b >> 32`. XLA fails on `lax.mulhi` in shard_map."""
    a0, a1, b0, b1 = a & 0xFFFF, a >> 16, b & 0xFFFF, b >> 16
    cross = a1 * b0 + (a0 * b0 >> 16)
    return a1 * b1 + (cross >> 16) + ((a0 * b1 + (cross & 0xFFFF)) >> 16)
