"""Turning users' values into arrays, and checking their shapes, without losing anything."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents._core.errors import PyTree, mistake, named_leaves

Array = jax.Array | np.ndarray


def as_array(value: Any, name: str) -> Array:
    """Returns a JAX array as it is, and anything else as NumPy in JAX's canonical dtype.

    JAX narrows 64-bit values without a word while x64 is off. This refuses those that don't fit.
    """
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, list | tuple) and any(
        isinstance(item, jax.core.Tracer) for item in jax.tree.leaves(value)
    ):
        return jnp.asarray(value)
    wide = np.asarray(value)
    if not (jnp.issubdtype(wide.dtype, jnp.number) or wide.dtype == bool):
        found = f"{type(value).__name__} of dtype {wide.dtype}"
        raise TypeError(mistake(name, "numbers", found, "Encode it as numbers, or leave it out."))
    dtype = jax.dtypes.canonicalize_dtype(wide.dtype.newbyteorder("="))
    if dtype == wide.dtype:
        return wide
    with np.errstate(over="ignore"):
        narrow = wide.astype(dtype)
    lost = narrow != wide if dtype.kind in "iu" else np.isinf(narrow) & np.isfinite(wide)
    if lost.any():
        fix = "Rescale it, or turn on 64 bits: jax.config.update('jax_enable_x64', True)."
        raise ValueError(mistake(name, f"values that fit {dtype}", wide[lost][0], fix))
    return narrow


def as_arrays(tree: PyTree, name: str) -> PyTree:
    """`as_array` on every leaf."""
    leaves = [as_array(leaf, path) for path, leaf in named_leaves(tree, name)]
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def as_flags(value: Any, name: str) -> Array:
    """Returns booleans. Numbers pass if they are 0 or 1, which a trace cannot check."""
    flags = as_array(value, name)
    if flags.dtype == bool:
        return flags
    if not isinstance(flags, jax.core.Tracer):
        numbers = np.asarray(flags)
        others = numbers[(numbers != 0) & (numbers != 1)]
        if others.size:
            fix = "Pass flags, not discounts or counts."
            raise ValueError(mistake(name, "booleans, or 0 and 1", others[0], fix))
    return flags != 0


def check_leading(tree: PyTree, name: str, shape: tuple[int, ...], like: str) -> None:
    """Checks that every leaf starts with `shape`, which is that of the array named `like`."""
    for path, leaf in named_leaves(tree, name):
        if np.shape(leaf)[: len(shape)] != shape:
            fix = "Give every leaf the same leading axes."
            if np.shape(leaf) == ():
                fix = "A list counts as a pytree, so stack per-step values into one array."
            expected = f"a shape that starts with {shape}, like {like}"
            raise ValueError(mistake(path, expected, np.shape(leaf), fix))


def check_shape(array: Any, name: str, shape: tuple[int, ...], like: str) -> None:
    """Checks that `array` has exactly `shape`, which is that of the array named `like`."""
    found = np.shape(array)
    if found != shape:
        fix = "Per-step arrays are never broadcast: give them one shape."
        if (*shape, 1) == found or (*found, 1) == shape:
            fix = "Drop the last axis of size 1 with `[..., 0]`."
        raise ValueError(mistake(name, f"shape {shape}, like {like}", found, fix))


def sum_dtype(*arrays: Any) -> np.dtype:
    """The float type to add these up in: float32, unless one of them is float64."""
    wide = any(
        array.dtype == np.float64 and not getattr(array, "weak_type", False) for array in arrays
    )
    return np.dtype(np.float64 if wide else np.float32)
