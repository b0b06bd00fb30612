"""Means and variances over valid rows: of one batch, or of everything seen so far."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents._core.arrays import as_array, as_bounded, as_real, namespace, sum_dtype
from jaxagents._core.checks import check_leading, check_shape, same_structure
from jaxagents._core.eager import as_given, compiled
from jaxagents._core.errors import mistake, named_leaves
from jaxagents._core.flags import as_flags, not_flags, spoil
from jaxagents._core.pytrees import pytree
from jaxagents._core.rows import mask, spread, where
from jaxagents._core.types import ArrayLike, PyTree
from jaxagents.history.fields import as_columns


@compiled("axis_name")
def masked_mean(x: PyTree, valid: ArrayLike, *, axis_name: Hashable = None) -> PyTree:
    """The mean over the valid rows, as for a loss.

    A NaN in an invalid row is left out. One in a valid row shows in the result.

    Args:
        x: A pytree whose leaves lead with the shape of `valid`.
        valid: A flag for each row. The mean is over all of its axes. A traced number other than 0
            and 1 gives NaN.
        axis_name: Also reduces over this axis of a `vmap` or a `shard_map`.

    Returns:
        Each leaf's mean, with the leaf's further axes. It is zero if no row is valid.

    Examples:
        >>> import jaxagents as ja
        >>> float(ja.masked_mean([1.0, 2.0, float("nan")], [True, True, False]))
        1.5
    """
    x, valid = _rows(x, valid)
    return _mean(mask(valid, x), valid, valid.ndim, axis_name)


@compiled("axis_name", epsilon=as_given)
def standardize(
    x: PyTree, valid: ArrayLike, *, epsilon: float = 1e-8, axis_name: Hashable = None
) -> PyTree:
    """Gives the valid rows of one batch a mean of 0 and a variance of 1, as for advantages.

        (x - mean) / sqrt(variance + epsilon)

    The variance is the population's. A NaN, an infinity or a number whose square overflows (from
    1.8e19 in float32) gives NaN in its own place, and is left out of the mean and the variance.

    Args:
        x: A pytree whose leaves lead with the shape of `valid`. Each entry of a leaf's further axes
            is standardised apart.
        valid: A flag for each row, as for `masked_mean`.
        epsilon: Keeps the result finite when the variance is zero.
        axis_name: Also reduces over this axis of a `vmap` or a `shard_map`.

    Returns:
        Floats like `x`, and zero where invalid.

    Examples:
        >>> import jaxagents as ja
        >>> ja.standardize([1.0, 3.0, 9.0], [True, True, False]).round(3).tolist()
        [-1.0, 1.0, 0.0]
    """
    x, flags = _rows(x, valid)

    def one(leaf: jax.Array) -> jax.Array:
        sound = is_sound(mask(flags, leaf))
        used = sound & spread(flags, leaf.shape)
        _, centred, variance = _batch_moments(leaf, used, flags.ndim, axis_name)
        return jnp.where(sound, _over_deviation(centred, variance, epsilon), jnp.nan)

    return jax.tree.map(one, x)


def is_sound(x: jax.Array) -> jax.Array:
    """Which numbers a variance can take in: those whose squares are finite."""
    return jnp.isfinite(jnp.square(x))


def as_clip(clip: Any, name: str) -> Any:
    check_shape(clip, name, (), "any one number")
    return as_bounded(clip, name, 0, math.inf, "To clip nothing, pass None.")


def _as_floats(x: PyTree, name: str = "x") -> PyTree:
    leaves = [as_real(leaf, path) for path, leaf in named_leaves(x, name)]
    return jax.tree.unflatten(jax.tree.structure(x), [jnp.asarray(y, sum_dtype(y)) for y in leaves])


def _rows(x: PyTree, valid: Any) -> tuple[PyTree, Any]:
    if valid is None:
        raise TypeError(mistake("valid", "a flag a row", None, "It says which axes are rows."))
    flags = as_flags(valid, "valid")
    x = _as_floats(as_columns(x, "x", flags.shape))
    check_leading(x, "x", flags.shape, "valid")
    return spoil(not_flags(valid), x), flags


def _total(x: jax.Array, rank: int, axis_name: Hashable) -> jax.Array:
    total = x.sum(tuple(range(rank)))
    return total if axis_name is None else jax.lax.psum(total, axis_name)


def _mean(x: PyTree, valid: Any, rank: int, axis_name: Hashable) -> PyTree:
    """The mean over `rank` axes of an `x` that is zero where not `valid`.

    `valid` has a flag for each row, or for each number.
    """
    count = jnp.maximum(_total(jnp.asarray(valid, np.int32), rank, axis_name), 1)
    totals = jax.tree.map(lambda leaf: _total(leaf, rank, axis_name), x)
    return jax.tree.map(lambda total: total / count.astype(total.dtype), totals)


def _batch_moments(x: PyTree, valid: Any, rank: int, axis_name: Hashable) -> tuple[PyTree, ...]:
    """The mean of the valid rows, the rows less that mean, and their variance.

    The `residue` is the first mean's rounding, which would blow a constant up to +-1.
    """

    def less(rows: PyTree, mean: PyTree) -> PyTree:
        return mask(valid, jax.tree.map(lambda a, m: a - jnp.broadcast_to(m, a.shape), rows, mean))

    def variance(squares: jax.Array, residue: jax.Array) -> jax.Array:
        is_constant = squares <= jnp.square(residue) * (1 + 1e-5)
        return jnp.where(is_constant, 0, squares - jnp.square(residue))

    rough = _mean(mask(valid, x), valid, rank, axis_name)
    centred = less(x, rough)
    residue, squares = _mean((centred, jax.tree.map(jnp.square, centred)), valid, rank, axis_name)
    mean = jax.tree.map(jnp.add, rough, residue)
    return mean, less(centred, residue), jax.tree.map(variance, squares, residue)


def _over_deviation(centred: jax.Array, variance: jax.Array, epsilon: float) -> jax.Array:
    return centred * jnp.broadcast_to(jax.lax.rsqrt(variance + epsilon), centred.shape)


class Sum(NamedTuple):
    """Kahan's compensated sum, of arrays or pytrees of them.

    Late in a run, an amount is smaller than the gap between two floats, and a plain sum drops it.
    Here what rounding `lost` is kept, and goes in again with the next amount.
    """

    value: PyTree
    lost: PyTree

    @classmethod
    def of(cls, start: PyTree) -> Sum:
        """A sum that goes on from `start`, which may be one already."""
        if isinstance(start, Sum):
            return start
        return cls(start, jax.tree.map(lambda x: namespace(x).zeros_like(x), start))

    def add(self, amount: PyTree) -> Sum:
        amount = jax.tree.map(operator.add, amount, self.lost)
        total = jax.tree.map(operator.add, self.value, amount)
        return Sum(total, jax.tree.map(_lost, self.value, amount, total))


def _lost(before: Any, amount: Any, total: Any) -> Any:
    xp = namespace(total)
    with np.errstate(invalid="ignore"):  # An infinite total stays infinite, and loses nothing.
        return xp.where(xp.isfinite(total), amount - (total - before), 0)


@pytree
@dataclasses.dataclass(frozen=True, repr=False)
class RunningMoments:
    """The mean and population variance of all the valid rows seen so far, for any pytree.

    It is an immutable pytree: make one with `init`. Each total is kept in two floats (Kahan's
    compensated sum), so it needs no x64. After 60 million updates of one row, it is within 0.001%
    of float64.

    Examples:
        >>> import jaxagents as ja
        >>> moments = ja.RunningMoments.init(0.0).update([1.0, 2.0, 3.0, 6.0])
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
        """The mean so far, nested and shaped like one row."""
        return self._mean.value

    @property
    def variance(self) -> PyTree:
        """The population variance so far, like `mean`."""
        return self._variance.value

    def replace(self, /, **changes: Any) -> RunningMoments:
        """A changed copy, as for starting from a data set's known moments.

        Args:
            **changes: Any of `count`, `mean` and `variance`.
        """
        if unknown := changes.keys() - {"count", "mean", "variance"}:
            raise TypeError(mistake("replace", "count, mean or variance", ", ".join(unknown)))
        return dataclasses.replace(self, **{f"_{name}": x for name, x in changes.items()})

    @classmethod
    def init(cls, example: PyTree) -> RunningMoments:
        """Starts at count 0, mean 0 and variance 1.

        Args:
            example: One row, without batch axes: a pytree of arrays. For a spec, pass
                `specs.zero_spec_nest(spec)`.
        """

        def zeros(leaf: Any) -> jax.Array:
            leaf = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jnp.asarray(leaf)
            return jnp.zeros(leaf.shape, sum_dtype(leaf))

        mean = jax.tree.map(zeros, example)
        if not jax.tree.leaves(mean):
            fix = "For specs, pass ja.specs.zero_spec_nest(spec)."
            raise ValueError(mistake("example", "arrays", example, fix))
        count = jnp.zeros((), sum_dtype(*jax.tree.leaves(mean)))
        return cls(Sum.of(count), Sum.of(mean), Sum.of(jax.tree.map(jnp.ones_like, mean)))

    @compiled("axis_name")
    def update(
        self, x: PyTree, valid: ArrayLike | None = None, *, axis_name: Hashable = None
    ) -> RunningMoments:
        """The moments with a batch of rows added.

        All leaves share one `count`. So a row is left out whole if it holds a NaN, an infinity or
        numbers whose squares overflow.

        Args:
            x: Like the example given to `init`, after any batch axes.
            valid: A flag for each row, shaped like those batch axes. By default all are valid.
            axis_name: Also reduces over this axis of a `vmap` or a `shard_map`.

        Raises:
            ValueError: `x` is not nested or shaped like the example.
        """
        old = self._as_floats()
        x, batch = old._checked(x)
        flags = jnp.ones(batch, bool) if valid is None else as_flags(valid, "valid")
        check_shape(flags, "valid", batch, "the batch axes of x")
        rank = len(batch)
        for leaf in jax.tree.leaves(x):
            flags = flags & jnp.isfinite(jnp.square(leaf).sum(tuple(range(rank, leaf.ndim))))
        mean, _, variance = _batch_moments(spoil(not_flags(valid), x), flags, rank, axis_name)
        return _merged(old, _total(jnp.asarray(flags, np.int32), rank, axis_name), mean, variance)

    @compiled(epsilon=as_given, clip=as_clip)
    def normalize(self, x: PyTree, *, epsilon: float = 1e-8, clip: float | None = None) -> PyTree:
        """Standardises `x` by these moments, and leaves them as they are.

            (x - mean) / sqrt(variance + epsilon)

        A NaN, an infinity or a number whose square overflows gives NaN, which clipping cannot hide.

        Args:
            x: Like the example given to `init`, after any batch axes.
            epsilon: Keeps the result finite when the variance is zero.
            clip: If given, the result is clipped to `[-clip, clip]`.
        """

        def one(leaf: jax.Array, mean: jax.Array, variance: jax.Array) -> jax.Array:
            leaf, mean, variance = (y.astype(sum_dtype(leaf, mean)) for y in (leaf, mean, variance))
            sound = is_sound(leaf)
            # Zeroed first, since a NaN would reach the gradient of the variance.
            centred = mask(sound, leaf) - jnp.broadcast_to(mean, leaf.shape)
            scaled = clipped(_over_deviation(centred, variance, epsilon), clip)
            return jnp.where(sound, scaled, jnp.nan)

        moments = self._as_floats()
        return jax.tree.map(one, moments._checked(x)[0], moments.mean, moments.variance)

    def _as_floats(self) -> RunningMoments:
        """The same moments as float arrays, whatever numbers `replace` was given."""
        mean, variance = _as_floats(self.mean, "mean"), _as_floats(self.variance, "variance")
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
        x, means = _as_floats(x), jax.tree.leaves(self.mean)
        first = jax.tree.leaves(x)[0]
        batch = first.shape[: max(first.ndim - means[0].ndim, 0)]
        for (path, leaf), mean in zip(named_leaves(x, "x"), means, strict=True):
            check_shape(leaf, path, batch + mean.shape, "a batch of the example given to init")
        return x, batch


def clipped(x: jax.Array, clip: Any) -> jax.Array:
    """`x` within `[-clip, clip]`. A negative `clip` is refused, or gives NaN if it is traced."""
    if clip is None:
        return x
    clip = as_clip(clip, "clip")
    limit = jnp.where(clip < 0, jnp.nan, jnp.asarray(clip, x.dtype))
    return jnp.clip(x, -limit, limit)


@jax.jit
def _merged(
    old: RunningMoments, added: jax.Array, mean: PyTree, variance: PyTree
) -> RunningMoments:
    """Merges the moments with a batch's, by the formulas of Chan, Golub and LeVeque.

    Each result starts from the side with more rows and adds a correction, which keeps more digits.
    """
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
