"""Uniform integers, cheaply and without the bias that `randint` has on long spans."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import sequential_vmap

from jaxagents._core.loops import vary_alike


def below(key: jax.Array, limit: jax.Array, count: int) -> jax.Array:
    """`count` integers in `[0, limit)`; `limit` is a scalar, or one for each."""

    # Philox, seeded from the key, is one kernel on a CPU, where `randint` is two loops.
    @sequential_vmap  # Its own batching rule would ignore all seeds but the first.
    def philox(seed: jax.Array) -> jax.Array:
        return lax.rng_bit_generator(seed, (2, count), jnp.uint32, lax.RandomAlgorithm.RNG_PHILOX)[
            1
        ]

    seed = jax.random.bits(key, (4,), jnp.uint32)
    bits, _ = vary_alike((philox(seed), seed))
    limit = jnp.maximum(limit, 1).astype(jnp.uint32)
    # The lowest 2**32 % limit values would favour small results, so they are drawn again.
    return (jnp.where(bits[0] < -limit % limit, bits[1], bits[0]) % limit).astype(jnp.int32)
