"""Means and variances over valid rows. `axis_name` also reduces over a mapped or sharded axis."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents._core.arrays import as_real, sum_dtype
from jaxagents._core.checks import check_leading
from jaxagents._core.errors import mistake, named_leaves
from jaxagents._core.flags import as_flags, not_flags, spoil
from jaxagents._core.masking import mask
from jaxagents._core.types import ArrayLike, PyTree
from jaxagents.history.fields import as_columns


def masked_mean(x: PyTree, valid: ArrayLike, *, axis_name: Hashable = None) -> PyTree:
    """The mean of each leaf over the axes of `valid`, which lead it; zero if no row is valid.

    >>> float(masked_mean(jnp.array([1.0, 2.0, jnp.nan]), [True, True, False]))
    1.5
    """
    x, valid = _rows(x, valid)
    return _mean(x, valid, axis_name)


def standardize(
    x: PyTree, valid: ArrayLike, *, epsilon: float = 1e-8, axis_name: Hashable = None
) -> PyTree:
    """`(x - mean) / sqrt(variance + epsilon)` over the valid rows; the others give zero."""
    x, valid = _rows(x, valid)
    _, centred, variance = batch_moments(x, valid, axis_name)
    return jax.tree.map(lambda c, v: over_deviation(c, v, epsilon), centred, variance)


def as_floats(x: PyTree, name: str = "x") -> PyTree:
    leaves = [as_real(leaf, path) for path, leaf in named_leaves(x, name)]
    return jax.tree.unflatten(jax.tree.structure(x), [jnp.asarray(y, sum_dtype(y)) for y in leaves])


def _rows(x: PyTree, valid: Any) -> tuple[PyTree, Any]:
    if valid is None:
        raise TypeError(mistake("valid", "a flag a row", None, "It says which axes are rows."))
    flags = as_flags(valid, "valid")
    x = as_floats(as_columns(x, "x", flags.shape))
    check_leading(x, "x", flags.shape, "valid")
    return spoil(not_flags(valid), x), flags


def count_of(valid: Any, axis_name: Hashable) -> jax.Array:
    return _total(jnp.asarray(valid, np.int32), valid.ndim, axis_name)


def _total(x: jax.Array, rank: int, axis_name: Hashable) -> jax.Array:
    total = x.sum(tuple(range(rank)))
    return total if axis_name is None else jax.lax.psum(total, axis_name)


def _mean(x: PyTree, valid: Any, axis_name: Hashable) -> PyTree:
    count = jnp.maximum(count_of(valid, axis_name), 1)
    totals = jax.tree.map(lambda leaf: _total(leaf, valid.ndim, axis_name), mask(valid, x))
    return jax.tree.map(lambda total: total / count.astype(total.dtype), totals)


def batch_moments(x: PyTree, valid: Any, axis_name: Hashable) -> tuple[PyTree, PyTree, PyTree]:
    """The mean of the valid rows, the rows less that mean, and their variance."""

    def centre(rows: PyTree) -> tuple[PyTree, PyTree]:
        mean = _mean(rows, valid, axis_name)
        return mean, mask(
            valid, jax.tree.map(lambda a, m: a - jnp.broadcast_to(m, a.shape), rows, mean)
        )

    # The second pass removes the first one's rounding, which would blow a constant up to +-1.
    rough, centred = centre(x)
    residue, centred = centre(centred)
    variance = _mean(jax.tree.map(jnp.square, centred), valid, axis_name)
    return jax.tree.map(jnp.add, rough, residue), centred, variance


def over_deviation(centred: jax.Array, variance: jax.Array, epsilon: float) -> jax.Array:
    return centred * jnp.broadcast_to(jax.lax.rsqrt(variance + epsilon), centred.shape)
