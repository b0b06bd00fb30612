"""The mean and variance of everything seen so far."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp

from jaxagents._core.arrays import as_array, as_bounded, sum_dtype
from jaxagents._core.checks import check_shape, same_structure
from jaxagents._core.errors import mistake, named_leaves
from jaxagents._core.flags import as_flags, not_flags, spoil
from jaxagents._core.pytrees import pytree
from jaxagents._core.types import ArrayLike, PyTree
from jaxagents.history.statistics.masked import as_floats, batch_moments, count_of, over_deviation
from jaxagents.history.statistics.rounding import add_unbiased, seed_from


@pytree
@dataclasses.dataclass(frozen=True)
class RunningMoments:
    """The mean and population variance of all the valid rows seen so far, for any pytree.

    >>> moments = RunningMoments.init(0.0).update(jnp.array([1.0, 2.0, 3.0, 6.0]))
    >>> float(moments.mean), float(moments.variance)
    (3.0, 3.5)
    """

    count: jax.Array
    mean: PyTree
    variance: PyTree

    replace = dataclasses.replace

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

    def update(
        self, x: PyTree, valid: ArrayLike | None = None, *, axis_name: Hashable = None
    ) -> RunningMoments:
        """Adds the rows of `x`, which has any batch axes; `valid` has those axes alone."""
        old = self._as_floats()
        x, batch = old._checked(x)
        flags = jnp.ones(batch, bool) if valid is None else as_flags(valid, "valid")
        check_shape(flags, "valid", batch, "the batch axes of x")
        mean, _, variance = batch_moments(spoil(not_flags(valid), x), flags, axis_name)
        added = count_of(flags, axis_name).astype(old.count.dtype)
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

    def normalize(self, x: PyTree, *, epsilon: float = 1e-8, clip: float | None = None) -> PyTree:
        """`(x - mean) / sqrt(variance + epsilon)`, with any batch axes; at most `clip` in size."""
        if clip is not None:
            check_shape(clip, "clip", (), "any one number")
            clip = as_bounded(clip, "clip", 0, math.inf, "To clip nothing, pass None.")

        def one(leaf: jax.Array, mean: jax.Array, variance: jax.Array) -> jax.Array:
            leaf, mean, variance = (y.astype(sum_dtype(leaf, mean)) for y in (leaf, mean, variance))
            scaled = over_deviation(leaf - jnp.broadcast_to(mean, leaf.shape), variance, epsilon)
            if clip is None:
                return scaled
            limit = jnp.where(clip < 0, jnp.nan, jnp.asarray(clip, scaled.dtype))
            return jnp.clip(scaled, -limit, limit)

        moments = self._as_floats()
        return jax.tree.map(one, moments._checked(x)[0], moments.mean, moments.variance)

    def _as_floats(self) -> RunningMoments:
        """The same moments as float arrays, whatever numbers `replace` was given."""
        mean, variance = as_floats(self.mean, "mean"), as_floats(self.variance, "variance")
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
        x, means = as_floats(x), jax.tree.leaves(self.mean)
        first = jax.tree.leaves(x)[0]
        batch = first.shape[: max(first.ndim - means[0].ndim, 0)]
        for (path, leaf), mean in zip(named_leaves(x, "x"), means, strict=True):
            check_shape(leaf, path, batch + mean.shape, "a batch of the example given to init")
        return x, batch
