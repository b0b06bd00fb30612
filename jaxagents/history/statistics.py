"""Means and variances over valid rows. `axis_name` also reduces over a mapped or sharded axis."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxagents._core.arrays import (
    as_array,
    as_real,
    check_leading,
    check_shape,
    same_structure,
    sum_dtype,
)
from jaxagents._core.errors import PyTree, mistake, named_leaves
from jaxagents._core.flags import as_flags, not_flags, spoil
from jaxagents._core.masking import mask
from jaxagents.history.fields import as_columns
from jaxagents.history.rounding import add_unbiased, seed_from


def masked_mean(x: PyTree, valid: Any, *, axis_name: Hashable = None) -> PyTree:
    """The mean of each leaf over the axes of `valid`, which lead it; zero if no row is valid.

    >>> float(masked_mean(jnp.array([1.0, 2.0, jnp.nan]), [True, True, False]))
    1.5
    """
    x, valid = _rows(x, valid)
    return _mean(x, valid, axis_name)


def standardize(
    x: PyTree, valid: Any, *, epsilon: float = 1e-8, axis_name: Hashable = None
) -> PyTree:
    """`(x - mean) / sqrt(variance + epsilon)` over the valid rows; the others give zero."""
    x, valid = _rows(x, valid)
    _, centred, variance = _moments(x, valid, axis_name)
    return jax.tree.map(lambda c, v: _scale(c, v, epsilon), centred, variance)


@struct.dataclass
class RunningMoments:
    """The mean and population variance of all the valid rows seen so far, for any pytree.

    >>> moments = RunningMoments.init(0.0).update(jnp.array([1.0, 2.0, 3.0, 6.0]))
    >>> float(moments.mean), float(moments.variance)
    (3.0, 3.5)
    """

    count: jax.Array
    mean: PyTree
    variance: PyTree

    @classmethod
    def init(cls, example: PyTree) -> RunningMoments:
        """Starts at mean 0 and variance 1. `example` is one row, without batch axes."""

        def zeros(leaf: Any) -> jax.Array:
            leaf = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jnp.asarray(leaf)
            return jnp.zeros(leaf.shape, sum_dtype(leaf))

        mean = jax.tree.map(zeros, example)
        if not jax.tree.leaves(mean):
            fix = "For specs, pass ja.specs.zero_spec_nest(spec)."
            raise ValueError(mistake("example", "arrays", example, fix))
        count = jnp.zeros((), sum_dtype(*jax.tree.leaves(mean)))
        return cls(count, mean, jax.tree.map(jnp.ones_like, mean))

    def update(self, x: PyTree, valid: Any = None, *, axis_name: Hashable = None) -> RunningMoments:
        """Adds the rows of `x`, which has any batch axes; `valid` has those axes alone."""
        old = self._as_floats()
        x, batch = old._checked(x)
        given, valid = valid, jnp.ones(batch, bool) if valid is None else as_flags(valid, "valid")
        check_shape(valid, "valid", batch, "the batch axes of x")
        mean, _, variance = _moments(spoil(not_flags(given), x), valid, axis_name)
        added = _total(jnp.asarray(valid, np.int32), valid.ndim, axis_name).astype(old.count.dtype)
        total = jnp.where(old.count + added > 0, old.count + added, 1)
        seed = seed_from((old.count, mean, variance))

        # Chan, Golub and LeVeque's merge, as a small step away from the heavier side.
        def merge(before: jax.Array, new: jax.Array, gap: Any = 0) -> jax.Array:
            share, kept = ((n / total).astype(before.dtype) for n in (added, old.count))
            change = new.astype(before.dtype) - before
            start = jnp.where(share > 0.5, new.astype(before.dtype), before)
            step = jnp.where(share > 0.5, -kept, share) * change
            return add_unbiased(start, step + share * kept * gap * gap, seed)

        gaps = jax.tree.map(lambda before, new: new.astype(before.dtype) - before, old.mean, mean)
        return RunningMoments(
            add_unbiased(old.count, added, seed),
            jax.tree.map(merge, old.mean, mean),
            jax.tree.map(merge, old.variance, variance, gaps),
        )

    def normalize(self, x: PyTree, *, epsilon: float = 1e-8) -> PyTree:
        """`(x - mean) / sqrt(variance + epsilon)`, with any batch axes."""

        def one(leaf: jax.Array, mean: jax.Array, variance: jax.Array) -> jax.Array:
            leaf, mean, variance = (y.astype(sum_dtype(leaf, mean)) for y in (leaf, mean, variance))
            return _scale(leaf - jnp.broadcast_to(mean, leaf.shape), variance, epsilon)

        moments = self._as_floats()
        return jax.tree.map(one, moments._checked(x)[0], moments.mean, moments.variance)

    def _as_floats(self) -> RunningMoments:
        """The same moments as float arrays, whatever numbers `replace` was given."""
        mean, variance = _floats(self.mean, "mean"), _floats(self.variance, "variance")
        if not same_structure(mean, variance):
            found, due = jax.tree.structure(variance), jax.tree.structure(mean)
            fix = "Give replace arrays, nested like the example given to init."
            raise ValueError(mistake("variance", f"{due}, like mean", found, fix))
        mean = jax.tree.map(lambda m, v: jnp.broadcast_arrays(m, v)[0], mean, variance)
        variance = jax.tree.map(lambda m, v: jnp.full_like(m, v), mean, variance)
        count = jnp.asarray(self.count, sum_dtype(*jax.tree.leaves(mean)))
        return RunningMoments(count, mean, variance)

    def _checked(self, x: PyTree) -> tuple[PyTree, tuple[int, ...]]:
        if isinstance(self.mean, jax.Array) and isinstance(x, list):
            x = as_array(x, "x")
        if not same_structure(x, self.mean):
            fix = "Pass a pytree like the example given to init."
            raise ValueError(
                mistake("x", jax.tree.structure(self.mean), jax.tree.structure(x), fix)
            )
        x, means = _floats(x), jax.tree.leaves(self.mean)
        first = jax.tree.leaves(x)[0]
        batch = first.shape[: max(first.ndim - means[0].ndim, 0)]
        for (path, leaf), mean in zip(named_leaves(x, "x"), means, strict=True):
            check_shape(leaf, path, batch + mean.shape, "a batch of the example given to init")
        return x, batch


def _floats(x: PyTree, name: str = "x") -> PyTree:
    leaves = [as_real(leaf, path) for path, leaf in named_leaves(x, name)]
    return jax.tree.unflatten(jax.tree.structure(x), [jnp.asarray(y, sum_dtype(y)) for y in leaves])


def _rows(x: PyTree, valid: Any) -> tuple[PyTree, Any]:
    if valid is None:
        raise TypeError(mistake("valid", "a flag a row", None, "It says which axes are rows."))
    flags = as_flags(valid, "valid")
    x = _floats(as_columns(x, "x", flags.shape))
    check_leading(x, "x", flags.shape, "valid")
    return spoil(not_flags(valid), x), flags


def _total(x: jax.Array, rank: int, axis_name: Hashable) -> jax.Array:
    total = x.sum(tuple(range(rank)))
    return total if axis_name is None else jax.lax.psum(total, axis_name)


def _mean(x: PyTree, valid: Any, axis_name: Hashable) -> PyTree:
    count = jnp.maximum(_total(jnp.asarray(valid, np.int32), valid.ndim, axis_name), 1)
    totals = jax.tree.map(lambda leaf: _total(leaf, valid.ndim, axis_name), mask(valid, x))
    return jax.tree.map(lambda total: total / count.astype(total.dtype), totals)


def _moments(x: PyTree, valid: Any, axis_name: Hashable) -> tuple[PyTree, PyTree, PyTree]:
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


def _scale(centred: jax.Array, variance: jax.Array, epsilon: float) -> jax.Array:
    return centred * jnp.broadcast_to(jax.lax.rsqrt(variance + epsilon), centred.shape)
