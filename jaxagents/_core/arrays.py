"""Turning users' values into arrays, without losing anything."""

import contextlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents._core.errors import is_traced, mistake, named_leaves
from jaxagents._core.types import Array, PyTree

USE_X64 = "Rescale it, or turn on 64 bits: jax.config.update('jax_enable_x64', True)."
_NATIVE = set(map(np.dtype, (bool, np.uint8, np.int32, np.float32)))  # These need no check.


def namespace(*arrays: Any) -> Any:
    """`jax.numpy` if any of these is a JAX array, otherwise `numpy`."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def is_masked(value: Any) -> bool:
    """Whether `value` is a NumPy masked array that hides any entry."""
    return isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value)


def _items(value: Any) -> list[Any]:
    return jax.tree.leaves(value) if isinstance(value, list | tuple) else [value]


def to_numpy(value: Any, name: str) -> np.ndarray:
    """`np.asarray`, which also reads a bfloat16 tensor, and never reads a mapping as its keys."""
    for kind in set(map(type, _items(value))):
        if issubclass(kind, Mapping) and not issubclass(kind, dict):
            fix = "Where a pytree is taken, pass dict(x)."
            raise TypeError(mistake(name, "an array", f"a mapping, {kind.__name__}", fix))
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(mistake(name, "an array", f"ragged rows ({error})", "Pad them.")) from None
    except (TypeError, RuntimeError) as error:
        # NumPy cannot read PyTorch's bfloat16 or GPU tensors, but JAX can if they are contiguous.
        # With x64 off, it would narrow them unchecked.
        if isinstance(error, TypeError) and hasattr(value, "__dlpack__"):
            with contextlib.suppress(ValueError, RuntimeError, BufferError), jax.enable_x64(True):
                packed = value.contiguous() if hasattr(value, "contiguous") else value
                return np.asarray(jnp.from_dlpack(packed))
        found = f"a {type(value).__name__} that NumPy cannot read ({error})"
        fix = "Make it a NumPy array, as with x.detach().cpu().float().numpy()."
        raise TypeError(mistake(name, "an array", found, fix)) from error


def to_jax(x: Array) -> jax.Array:
    """JAX may share a NumPy array's memory, which its owner may refill. This copies it first."""
    return x if isinstance(x, jax.Array) else jax.device_put(np.array(x))


def _is_ready(value: Any) -> bool:
    return value.dtype in _NATIVE if type(value) is np.ndarray else isinstance(value, jax.Array)


def as_array(value: Any, name: str) -> Array:
    """Returns a JAX array as it is, and anything else as NumPy in JAX's canonical dtype.

    JAX narrows 64-bit values without a word while x64 is off. This refuses those that don't fit.
    """
    if _is_ready(value):
        return value
    items = _items(value)
    if any(isinstance(item, jax.core.Tracer) for item in items):
        return jnp.asarray(value)
    if any(map(is_masked, items)):
        fix = "Pass x.filled(0), and mark padding with `valid`."
        raise ValueError(mistake(name, "every value", "a masked array with missing ones", fix))
    wide = to_numpy(value, name)
    if not (jnp.issubdtype(wide.dtype, jnp.number) or wide.dtype == bool):
        found = f"{type(value).__name__} of dtype {wide.dtype}"
        raise TypeError(mistake(name, "numbers", found, "Encode it as numbers, or leave it out."))
    dtype = jax.dtypes.canonicalize_dtype(wide.dtype.newbyteorder("="))
    return cast(wide, dtype, name, USE_X64)


def as_real(value: Any, name: str) -> Array:
    """`as_array`, but refusing complex numbers: a cast to floats would drop the imaginary part."""
    array = as_array(value, name)
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        fix = "Split complex numbers into their real and imaginary parts."
        raise TypeError(mistake(name, "real numbers", array.dtype, fix))
    return array


def as_arrays(tree: PyTree, name: str) -> PyTree:
    """`as_array` on every leaf."""
    if all(map(_is_ready, jax.tree.leaves(tree))):
        return tree
    leaves = [as_array(leaf, path) for path, leaf in named_leaves(tree, name)]
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def sum_dtype(*arrays: Any) -> np.dtype:
    """The float type to add these up in: float32, unless one of them is float64."""
    wide = any(
        array.dtype == np.float64 and not getattr(array, "weak_type", False) for array in arrays
    )
    return np.dtype(np.float64 if wide else np.float32)


def as_fraction(value: Any, name: str) -> Any:
    """Checks that a discount or the like lies in [0, 1], wherever it is concrete."""
    return as_bounded(value, name, 0, 1, "Use a value such as 0.99.")


def as_bounded(value: Any, name: str, low: float, high: float, fix: str, valid: Any = None) -> Any:
    """Checks that `value` lies in `[low, high]`, wherever it is concrete and `valid`."""
    if isinstance(value, int | float) and low <= value <= high:
        return float(value)
    array = as_real(value, name)
    if not isinstance(array, jax.core.Tracer):
        numbers = np.asarray(array)
        wrong = (numbers < low) | (numbers > high)
        if not numbers.ndim:  # Only a lone NaN is refused: one in an array may be padding.
            wrong |= numbers != numbers
        leads = valid is not None and np.shape(valid) == numbers.shape[: np.ndim(valid)]
        if leads and not is_traced(valid):
            wrong &= np.expand_dims(np.asarray(valid), tuple(range(np.ndim(valid), numbers.ndim)))
        if wrong.any():
            raise ValueError(mistake(name, f"a number in [{low}, {high}]", numbers[wrong][0], fix))
    return array


def cast(
    array: np.ndarray, dtype: Any, name: str, fix: str, rounds: bool = True, expected: str = ""
) -> np.ndarray:
    """Casts on the host, refusing a value that changes. With `rounds`, floats may lose digits."""
    if array.dtype == dtype:
        return array
    if rounds and array.dtype == np.float64 and dtype == np.float32:
        # A host environment needs this cast at every step. It is quickest to let NumPy raise on
        # an overflow, and to search for the value only then.
        with contextlib.suppress(FloatingPointError), np.errstate(over="raise"):
            return array.astype(dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        result = array.astype(dtype)
        if rounds and jnp.issubdtype(dtype, jnp.inexact):
            lost = ~np.isfinite(result) & np.isfinite(array)
        else:
            # Each test alone misses a case. Comparing two dtypes may round the difference away,
            # and casting back undoes a wrapped sign.
            lost = (result != array) | (result.astype(array.dtype) != array)
            lost &= (result == result) | (array == array)  # A NaN that stays one is kept.
            if array.dtype.kind == "f" and result.dtype.kind in "iu":
                # Some CPUs cast 2.0**63 to the largest int64, which rounds back to 2.0**63.
                lost |= array >= float(np.iinfo(result.dtype).max + 1)
    if lost.any():
        expected = expected or f"values that fit {result.dtype}"
        raise ValueError(mistake(name, expected, array[lost][0], fix))
    return result
