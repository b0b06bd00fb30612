"""Bounds: exact arithmetic on them, and the one test of whether values lie within them.

Bounds stay NumPy arrays, since the host always has 64 bits and JAX may not.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents._core.arrays import cast, to_numpy
from jaxagents._core.errors import is_traced, mistake


def is_whole(dtype: Any) -> bool:
    """Whether `dtype` holds integers or booleans."""
    return bool(jnp.issubdtype(dtype, jnp.integer) or dtype == np.bool_)


def canonical(dtype: Any) -> np.dtype:
    """The dtype that JAX uses for `dtype` under the current x64 setting."""
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def expected_dtype(spec: Any, array: Any) -> np.dtype:
    """The spec's dtype for a host array, and its canonical form for a JAX array."""
    on_device = isinstance(array, jax.Array | jax.ShapeDtypeStruct)
    return canonical(spec.dtype) if on_device else spec.dtype


def dtype_range(dtype: Any) -> tuple[Any, Any]:
    """The least and the greatest finite value (of each part, if complex), as Python numbers."""
    if dtype == np.bool_:
        return 0, 1
    if is_whole(dtype):
        return int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max)
    return float(jnp.finfo(dtype).min), float(jnp.finfo(dtype).max)


def exact(value: Any, dtype: np.dtype, name: str) -> np.ndarray:
    """Casts to `dtype`. Floats may round; anything that would wrap or overflow is refused."""
    if is_traced(value):
        fix = "Build the spec outside `jit`, or under `jax.ensure_compile_time_eval()`."
        raise TypeError(mistake(name, "concrete numbers", "traced ones", fix))
    given = to_numpy(value, name)
    if given.dtype == object:
        numeric = all(isinstance(item, int | float) for item in given.flat)
    else:
        numeric = is_whole(given.dtype) or jnp.issubdtype(given.dtype, jnp.floating)
    if not numeric:
        raise TypeError(mistake(name, "real numbers", repr(value)))
    low, high = dtype_range(dtype)
    whole = is_whole(dtype)
    span = f"whole numbers from {low} to {high}" if whole else f"numbers from {low:g} to {high:g}"
    expected = f"{span}, as {dtype} holds"
    fix = "Correct the value, or choose a dtype that holds it."
    if whole and isinstance(value, list | tuple) and given.dtype == np.float64:
        given = np.array(value, object)  # NumPy rounds a mix of small and huge ints.
    if np.any(given != given):
        raise ValueError(mistake(name, expected, np.nan, fix))
    try:
        if given.dtype == object and not whole:
            given = given.astype(np.float64)
        result = cast(given, dtype, name, fix, expected=expected)
    except OverflowError:  # NumPy's way to refuse a Python number that doesn't fit.
        raise ValueError(mistake(name, expected, show(given), fix)) from None
    if np.any(result != result):  # Some 8-bit floats turn an infinity into a NaN.
        raise ValueError(mistake(name, expected, show(given), fix))
    return result


def any_above(low: np.ndarray, high: np.ndarray) -> bool:
    """`(low > high).any()`, without building the grid that a column and a row broadcast to."""
    if low.size == 0 or high.size == 0:
        return False
    rank = max(low.ndim, high.ndim)
    low, high = with_rank(low, rank), with_rank(high, rank)
    most = low.max(tuple(i for i in range(rank) if high.shape[i] == 1), keepdims=True)
    least = high.min(tuple(i for i in range(rank) if low.shape[i] == 1), keepdims=True)
    return bool(np.any(most > least))


def saturate(bound: np.ndarray, dtype: Any) -> np.ndarray:
    """Casts integers to integers, or floats to floats, clipping finite values to `dtype`."""
    if bound.dtype == dtype:
        return bound
    low, high = dtype_range(dtype)
    if not is_whole(dtype):
        wide = bound.astype(np.float64)
        return np.where(np.isinf(wide), wide, np.clip(wide, low, high)).astype(dtype)
    wide = widen(bound)
    least, most = dtype_range(wide.dtype)
    return np.asarray(np.clip(wide, max(low, least), min(high, most))).astype(dtype)


def widen(array: np.ndarray) -> np.ndarray:
    """The same values in 64 bits."""
    if not is_whole(array.dtype):
        return array.astype(np.float64)
    return array.astype(np.uint64 if array.dtype == np.uint64 else np.int64)


def spans(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """`high - low` for whole numbers, as uint64, which holds any such difference."""
    return np.asarray(np.subtract(widen(high).astype(np.uint64), widen(low).astype(np.uint64)))


def bounds_of(spec: Any, dtype: np.dtype, name: str) -> tuple[np.ndarray, np.ndarray]:
    """A spec's bounds in `dtype`, which is the spec's own or its canonical form.

    An unbounded spec gets the widest bounds that `dtype` holds.
    """
    if not hasattr(spec, "minimum"):
        # Integers and some 8-bit floats have no infinity.
        has_inf = not is_whole(dtype) and np.isinf(np.array(np.inf).astype(dtype))
        least, most = (-np.inf, np.inf) if has_inf else dtype_range(dtype)
        return np.array(least).astype(dtype), np.array(most).astype(dtype)
    if dtype != spec.dtype:
        least, most = dtype_range(dtype)
        if np.any(spec.minimum > most) or np.any(spec.maximum < least):
            fix = "Shift the bounds, or turn on 64 bits: jax.config.update('jax_enable_x64', True)."
            raise ValueError(mistake(name, f"bounds with values that fit {dtype}", spec, fix))
    return saturate(spec.minimum, dtype), saturate(spec.maximum, dtype)


def with_rank(bound: np.ndarray, rank: int) -> np.ndarray:
    """`bound` with leading axes of size 1 up to `rank`, as strict rank promotion requires."""
    return bound.reshape((1,) * (rank - bound.ndim) + bound.shape)


def outside(values: Any, low: np.ndarray, high: np.ndarray) -> tuple[Any, Any]:
    """Which `values` are below `low`, and which above `high`. Integer dtypes may differ.

    The result is NumPy for NumPy values. A NaN is neither below nor above.
    """
    low, high = with_rank(low, values.ndim), with_rank(high, values.ndim)
    if not is_whole(low.dtype):
        return values < low, values > high
    least, most = dtype_range(values.dtype)
    below = (values < saturate(low, values.dtype)) | (widen(low) > most)
    above = (values > saturate(high, values.dtype)) | (widen(high) < least)
    return below, above


def within(spec: Any, array: Any, name: str) -> Any:
    """Which elements fit the spec's dtype and bounds. The result is NumPy unless it is traced."""
    dtype = expected_dtype(spec, array)
    xp: Any = jnp if is_traced(array) else np
    array = xp.asarray(array)
    with np.errstate(over="ignore", invalid="ignore"):
        if not is_whole(dtype):
            held = array.astype(dtype)
            fits = xp.isfinite(held) | ~xp.isfinite(array)
            if not hasattr(spec, "minimum"):
                return fits
            ends = bounds_of(spec, dtype, name)
            low, high = (with_rank(end, held.ndim) for end in ends)
            return fits & (held >= low) & (held <= high)
        fits = True
        if not is_whole(array.dtype):
            held = array.astype(dtype)
            array, fits = held, held.astype(array.dtype) == array
    below, above = outside(array, *bounds_of(spec, dtype, name))
    return fits & ~below & ~above


def show(bound: np.ndarray) -> str:
    """A bound on one short line."""
    text = np.array2string(bound, separator=", ", threshold=16, formatter={"all": str})
    return " ".join(text.split())
