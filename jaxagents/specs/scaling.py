"""Bringing values inside a spec's bounds, and scaling between those and [-1, 1]."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents._core.arrays import as_real
from jaxagents._core.eager import compiled
from jaxagents._core.errors import is_traced, mistake
from jaxagents._core.types import PyTree
from jaxagents.specs import bounds
from jaxagents.specs.nests import is_bounded, is_spec, map_beside, outer_rank


@compiled()
def clip(spec: PyTree, values: PyTree) -> PyTree:
    """Moves each value to the nearest one within its bounds. A NaN stays NaN.

    Args:
        spec: A nest of specs.
        values: Nested like `spec`, with the same batch axes, or none, before each leaf's shape.

    Returns:
        The values, each in its spec's canonical dtype.

    Raises:
        TypeError: An integer spec is given floats. Round them as you see fit first.

    Examples:
        >>> import numpy as np
        >>> from jaxagents import specs
        >>> specs.clip(specs.BoundedTensorSpec((2,), np.int8, 0, 10), np.array([300, -4])).tolist()
        [10, 0]
    """
    outer_rank(spec, values)  # Checks the shapes.
    return map_beside(_clip, spec, values)


@compiled()
def scale_to_unit(spec: PyTree, values: PyTree) -> PyTree:
    """Maps each leaf's bounds onto [-1, 1], as for a network's inputs.

        2 * (values - minimum) / (maximum - minimum) - 1

    Nothing is clipped, and an element whose bounds are equal gives 0.

    Args:
        spec: A nest of bounded specs.
        values: Nested like `spec`, with the same batch axes, or none, before each leaf's shape.

    Returns:
        The values as float32, or as float64 for a 64-bit spec under x64.

    Raises:
        ValueError: A bound is missing, infinite or near the end of a float dtype, as gymnax's
            3.4e38 is. Or the floats could not tell the integers apart: from 2**24 in float32.

    Examples:
        >>> import numpy as np
        >>> from jaxagents import specs
        >>> spec = specs.BoundedTensorSpec((), np.float32, 0, 8)
        >>> specs.scale_to_unit(spec, np.array([0, 2, 8])).tolist()
        [-1.0, -0.5, 1.0]
    """

    def scale(path: str, leaf: Any, value: Any) -> jax.Array:
        value = as_real(value, path)
        low, high = _scalable_bounds(leaf, value.ndim, path)
        x = jnp.asarray(value, low.dtype)
        point = low == high
        return jnp.where(point, 0, (x - low) / np.where(point, 1, high - low) * 2 - 1)

    outer_rank(spec, values)  # Checks the shapes.
    return map_beside(scale, spec, values)


def _unless_rounded(spec: PyTree, name: str) -> PyTree:
    """A NaN is refused where it would be rounded, which takes a look at the values."""
    is_rounded = any(bounds.is_whole(leaf.dtype) for leaf in jax.tree.leaves(spec, is_spec))
    return NotImplemented if is_rounded else spec


@compiled(spec=_unless_rounded)
def scale_from_unit(spec: PyTree, values: PyTree) -> PyTree:
    """Maps [-1, 1] onto each leaf's bounds: the reverse of `scale_to_unit`.

        minimum + (maximum - minimum) * (clip(values, -1, 1) + 1) / 2

    A NaN stays NaN. Integers have none, so there it is refused, or gives the minimum under a trace.

    Args:
        spec: A nest of bounded specs.
        values: Nested like `spec`, with the same batch axes, or none, before each leaf's shape.

    Returns:
        The values, each in its spec's canonical dtype, and rounded for an integer spec.

    Raises:
        ValueError: The bounds are those that `scale_to_unit` refuses.

    Examples:
        >>> import numpy as np
        >>> from jaxagents import specs
        >>> spec = specs.BoundedTensorSpec((), np.float32, 0, 8)
        >>> specs.scale_from_unit(spec, np.array([-0.5, 3])).tolist()
        [2.0, 8.0]
    """

    def scale(path: str, leaf: Any, value: Any) -> jax.Array:
        unit = as_real(value, path)
        low, high = _scalable_bounds(leaf, unit.ndim, path)
        share = _between((jnp.asarray(unit, low.dtype) + 1) / 2, 0, 1)
        x = _between(low * (1 - share) + high * share, low, high)
        if bounds.is_whole(leaf.dtype):
            if not is_traced(unit) and np.isnan(unit).any():
                raise ValueError(mistake(path, f"numbers to round to {leaf.dtype}", "NaN"))
            x = jnp.round(jnp.where(jnp.isnan(x), low, x))
        return x.astype(bounds.canonical(leaf.dtype))

    outer_rank(spec, values)  # Checks the shapes.
    return map_beside(scale, spec, values)


def _between(x: Any, low: Any, high: Any) -> jax.Array:
    """A clip whose gradient at a bound is 1, where that of `jnp.clip` is 0.5."""
    return jnp.where(x < low, low, jnp.where(x > high, high, x))


def _clip(path: str, spec: Any, value: Any) -> jax.Array:
    dtype = bounds.canonical(spec.dtype)
    x = jnp.asarray(as_real(value, path))
    low, high = (bounds.with_rank(bound, x.ndim) for bound in bounds.bounds_of(spec, dtype, path))
    if not bounds.is_whole(dtype):
        return _between(x.astype(dtype), low, high) if is_bounded(spec) else x.astype(dtype)
    if not bounds.is_whole(x.dtype):
        fix = "Round them first: `jnp.round(x).astype(int)`."
        raise TypeError(mistake(path, f"integers for a spec of {spec.dtype}", x.dtype, fix))
    below, above = bounds.outside(x, low, high)
    return jnp.where(below, low, jnp.where(above, high, x.astype(dtype)))


def _scalable_bounds(spec: Any, rank: int, path: str) -> tuple[np.ndarray, np.ndarray]:
    """The bounds in the float type to scale in. Missing or huge ones are refused."""
    subject = f"the spec of {path}"
    fix = "Give it the bounds that its values really have, or leave this leaf out."
    if not is_bounded(spec):
        raise ValueError(mistake(subject, "bounds to scale by", spec, fix))
    dtype = bounds.canonical(spec.dtype)
    work = np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)
    low, high = (x.astype(np.float64) for x in (spec.minimum, spec.maximum))
    if bounds.is_whole(dtype):
        limit = 2.0 ** (jnp.finfo(work).nmant + 1)  # Beyond this, floats skip some integers.
    else:  # The largest float stands for no bound, and near it `high - low` would overflow.
        limit = min(bounds.dtype_range(dtype)[1], bounds.dtype_range(work)[1] / 8)
    if np.any(np.abs(low) >= limit) or np.any(np.abs(high) >= limit):
        raise ValueError(mistake(subject, f"bounds of magnitude below {limit:g}", spec, fix))
    return bounds.with_rank(low.astype(work), rank), bounds.with_rank(high.astype(work), rank)
