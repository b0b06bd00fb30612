"""Whether one array has the dtype of one spec, and lies within its bounds."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents._core.errors import is_traced, require_concrete
from jaxagents.specs import bounds


def expected_dtype(spec: Any, array: Any) -> np.dtype:
    """The spec's dtype for a host array, and its canonical form for a JAX array."""
    on_device = isinstance(array, jax.Array | jax.ShapeDtypeStruct)
    return bounds.canonical(spec.dtype) if on_device else spec.dtype


def within(spec: Any, array: Any, name: str) -> Any:
    """Which elements fit the spec's dtype and bounds. The result is NumPy unless it is traced."""
    dtype = expected_dtype(spec, array)
    xp: Any = jnp if is_traced(array) else np
    array = xp.asarray(array)
    with np.errstate(over="ignore", invalid="ignore"):
        if not bounds.is_whole(dtype):
            cast = array.astype(dtype)
            fits = xp.isfinite(cast) | ~xp.isfinite(array)
            if not hasattr(spec, "minimum"):
                return fits
            ends = bounds.bounds_of(spec, dtype, name)
            low, high = (bounds.with_rank(end, cast.ndim) for end in ends)
            return fits & (cast >= low) & (cast <= high)
        fits = True
        if not bounds.is_whole(array.dtype):
            cast = array.astype(dtype)
            array, fits = cast, cast.astype(array.dtype) == array
    below, above = bounds.outside(array, *bounds.bounds_of(spec, dtype, name))
    return fits & ~below & ~above


def conforms_exactly(spec: Any, array: Any, name: str = "array") -> bool:
    """TF-Agents' test: no batch axes, no wildcards, and Python numbers count as 64-bit."""
    if isinstance(array, int | float | complex):
        array = np.asarray(array)
    if not isinstance(array, np.ndarray | np.generic | jax.Array):
        return False
    if array.shape != spec.shape or array.dtype != expected_dtype(spec, array):
        return False
    if not hasattr(spec, "minimum"):
        return True
    require_concrete(array, f"Checking the bounds of {name}", "Use specs.contains.")
    return bool(np.all(within(spec, array, name)))
