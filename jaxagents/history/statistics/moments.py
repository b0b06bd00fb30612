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
from jaxagents._core.masking import where
from jaxagents._core.pytrees import pytree
from jaxagents._core.types import ArrayLike, PyTree
from jaxagents.history.statistics.masked import as_floats, batch_moments, count_of, over_deviation
from jaxagents.history.statistics.totals import Sum


@pytree
@dataclasses.dataclass(frozen=True, repr=False)
class RunningMoments:
    """The mean and population variance of all the valid rows seen so far, for any pytree.

    >>> moments = RunningMoments.init(0.0).update(jnp.array([1.0, 2.0, 3.0, 6.0]))
    >>> float(moments.mean), float(moments.variance)
    (3.0, 3.5)
    """

    _count: Sum
    _mean: Sum
    _variance: Sum

    def __post_init__(self) -> None:
        vars(self).update({name: Sum.of(x) for name, x in vars(self).items()})

    def __repr__(self) -> str:
        return f"RunningMoments(count={self.count}, mean={self.mean}, variance={self.variance})"

    @property
    def count(self) -> jax.Array:
        """How many rows it has seen, as a float."""
        return self._count.value

    @property
    def mean(self) -> PyTree:
        return self._mean.value

    @property
    def variance(self) -> PyTree:
        return self._variance.value

    def replace(self, /, **changes: Any) -> RunningMoments:
        """A copy with another `count`, `mean` or `variance`."""
        if unknown := changes.keys() - {"count", "mean", "variance"}:
            raise TypeError(mistake("replace", "count, mean or variance", ", ".join(unknown)))
        return dataclasses.replace(self, **{f"_{name}": x for name, x in changes.items()})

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
        return cls(Sum.of(count), Sum.of(mean), Sum.of(jax.tree.map(jnp.ones_like, mean)))

    def update(
        self, x: PyTree, valid: ArrayLike | None = None, *, axis_name: Hashable = None
    ) -> RunningMoments:
        """Adds the rows of `x`, which has any batch axes; `valid` has those axes alone."""
        old = self._as_floats()
        x, batch = old._checked(x)
        flags = jnp.ones(batch, bool) if valid is None else as_flags(valid, "valid")
        check_shape(flags, "valid", batch, "the batch axes of x")
        mean, _, variance = batch_moments(spoil(not_flags(valid), x), flags, axis_name)
        return _merged(old, count_of(flags, axis_name), mean, variance)

    def normalize(self, x: PyTree, *, epsilon: float = 1e-8, clip: float | None = None) -> PyTree:
        """`(x - mean) / sqrt(variance + epsilon)`, with any batch axes; at most `clip` in size."""

        def one(leaf: jax.Array, mean: jax.Array, variance: jax.Array) -> jax.Array:
            leaf, mean, variance = (y.astype(sum_dtype(leaf, mean)) for y in (leaf, mean, variance))
            scaled = over_deviation(leaf - jnp.broadcast_to(mean, leaf.shape), variance, epsilon)
            return clipped(scaled, clip)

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
        count = jnp.asarray(self.count, sum_dtype(*jax.tree.leaves(mean)))

        def like(model: PyTree, total: Sum) -> Sum:
            return Sum(*(jax.tree.map(jnp.full_like, model, part) for part in total))

        return RunningMoments(
            like(count, self._count), like(mean, self._mean), like(mean, self._variance)
        )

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


def clipped(x: jax.Array, clip: Any) -> jax.Array:
    """`x` within `[-clip, clip]`. A negative `clip` is refused, or gives NaN if it is traced."""
    if clip is None:
        return x
    check_shape(clip, "clip", (), "any one number")
    clip = as_bounded(clip, "clip", 0, math.inf, "To clip nothing, pass None.")
    limit = jnp.where(clip < 0, jnp.nan, jnp.asarray(clip, x.dtype))
    return jnp.clip(x, -limit, limit)


@jax.jit
def _merged(
    old: RunningMoments, added: jax.Array, mean: PyTree, variance: PyTree
) -> RunningMoments:
    """Chan, Golub and LeVeque's merge with a batch, as a small step away from the heavier side."""
    added = added.astype(old.count.dtype)
    count = old._count.add(added)
    share, kept = (n / jnp.where(count.value > 0, count.value, 1) for n in (added, old.count))
    batch_is_heavier = share > 0.5

    def gaps(before: Sum, batch: PyTree) -> PyTree:
        return jax.tree.map(lambda x, value, lost: x - value - lost, batch, *before)

    def times(weight: jax.Array, tree: PyTree) -> PyTree:
        return jax.tree.map(lambda x: weight.astype(x.dtype) * x, tree)

    def mixed(before: Sum, batch: PyTree) -> Sum:
        start = where(batch_is_heavier, Sum.of(batch), before)
        return start.add(times(jnp.where(batch_is_heavier, -kept, share), gaps(before, batch)))

    mean, variance = (
        jax.tree.map(lambda x, like: x.astype(like.dtype), x, old.mean) for x in (mean, variance)
    )
    between = times(share * kept, jax.tree.map(jnp.square, gaps(old._mean, mean)))
    return RunningMoments(
        count, mixed(old._mean, mean), mixed(old._variance, variance).add(between)
    )
