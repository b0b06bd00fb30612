"""Random keys, and uniform integers without the cost or the bias of `randint` on long spans."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import sequential_vmap

from jaxagents._core.errors import mistake
from jaxagents._core.loops import vary_alike


def as_key(key: Any, name: str) -> jax.Array:
    """Returns one typed key, given a typed or a raw one."""
    fix = "Make one with jax.random.key(seed), and use jax.vmap for several."
    if isinstance(key, jax.Array | np.ndarray) and key.dtype == np.uint32 and key.ndim:
        key = jax.random.wrap_key_data(jnp.asarray(key))
    if not (isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)):
        raise TypeError(mistake(name, "a random key", repr(key), fix))
    if key.shape:
        raise ValueError(mistake(name, "one key", f"keys of shape {key.shape}", fix))
    return key


def below(key: jax.Array, limit: jax.Array, count: int) -> jax.Array:
    """`count` uint32s in `[0, limit)`; `limit` is a scalar, or one for each."""
    seed = jnp.resize(jax.random.key_data(key), (4,))
    bits, _ = vary_alike((_philox(seed, (2, count)), seed))
    limit = jnp.maximum(limit, 1).astype(jnp.uint32)
    # The lowest 2**32 % limit values would favour small results, so they are drawn again.
    return jnp.where(bits[0] < -limit % limit, bits[1], bits[0]) % limit


def _philox(seed: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """One kernel on a CPU, where JAX's default is a loop. JAX's own Philox fails in shard_map."""
    philox = lax.RandomAlgorithm.RNG_PHILOX
    # Its own batching rule would ignore all seeds but the first.
    return sequential_vmap(lambda s: lax.rng_bit_generator(s, shape, jnp.uint32, philox)[1])(seed)
