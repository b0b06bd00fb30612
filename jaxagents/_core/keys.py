"""Reading the random keys that users pass in."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents._core.errors import mistake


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
