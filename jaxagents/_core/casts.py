"""The one cast that changes no value silently."""

import contextlib
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxagents._core.errors import mistake


def cast(
    array: np.ndarray, dtype: Any, name: str, fix: str, rounds: bool = True, expected: str = ""
) -> np.ndarray:
    """Casts on the host, refusing a value that changes. With `rounds`, floats may lose digits."""
    if array.dtype == dtype:
        return array
    if rounds and array.dtype == np.float64 and dtype == np.float32:
        # The usual case, at every step of a host environment. NumPy spots an overflow for free.
        with contextlib.suppress(FloatingPointError), np.errstate(over="raise"):
            return array.astype(dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        result = array.astype(dtype)
        if rounds and jnp.issubdtype(dtype, jnp.inexact):
            lost = ~np.isfinite(result) & np.isfinite(array)
        else:
            # Both ways: a sign can wrap there and back, and a comparison can round.
            lost = (result != array) | (result.astype(array.dtype) != array)
            lost &= (result == result) | (array == array)  # A NaN that stays one is kept.
            if array.dtype.kind == "f" and result.dtype.kind in "iu":
                # Some CPUs cast 2.0**63 to the largest int64, which rounds back to 2.0**63.
                lost |= array >= float(np.iinfo(result.dtype).max + 1)
    if lost.any():
        expected = expected or f"values that fit {result.dtype}"
        raise ValueError(mistake(name, expected, array[lost][0], fix))
    return result
