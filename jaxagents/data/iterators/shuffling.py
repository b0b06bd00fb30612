"""Shuffling a pytree's rows into equal minibatches."""

import functools
from collections.abc import Mapping
from typing import Any, overload

import jax
import jax.numpy as jnp

from jaxagents._core.arrays import as_arrays
from jaxagents._core.errors import mistake, named_leaves, static_int
from jaxagents._core.keys import as_key
from jaxagents._core.moving import store_is_first
from jaxagents._core.types import Array, PyTree
from jaxagents.data.iterators.base import Rows
from jaxagents.data.iterators.permutations import permutation


def movable_rows(tree: PyTree, axis: PyTree) -> tuple[PyTree, int]:
    """`tree` as arrays whose rows may be reordered, and how many rows they have along `axis`."""
    tree = store_is_first(as_arrays(tree, "tree"))
    leaves = list(named_leaves(tree, "tree"))
    if not leaves:
        raise ValueError(mistake("tree", "at least one array", repr(tree)))
    axes = _axis_of_each_leaf(axis, tree)
    (first_path, first), first_axis = leaves[0], axes[0]
    for (path, leaf), axis in zip(leaves, axes, strict=True):
        found = f"shape {leaf.shape}"
        if leaf.ndim <= axis:
            fix = "Give every leaf that axis. A list counts as a pytree, so stack its items."
            raise ValueError(mistake(path, f"an axis {axis}", found, fix))
        if leaf.shape[axis] != first.shape[first_axis]:
            expected = f"{first.shape[first_axis]} rows along axis {axis}, like {first_path}"
            raise ValueError(mistake(path, expected, found, "Give every leaf as many rows."))
    return tree, first.shape[first_axis]


def _axis_of_each_leaf(axis: PyTree, tree: PyTree) -> tuple[int, ...]:
    """Reads `axis` as a prefix of `tree`, as `vmap` reads `in_axes`."""
    if axis is None:
        raise TypeError(mistake("axis", "an int", None))
    axes = [static_int(each, path) for path, each in named_leaves(axis, "axis")]
    structure: Any = jax.tree.structure(axis)
    try:
        parts = structure.flatten_up_to(tree)
    except ValueError as error:
        fix = "Nest it like the tree, with one int for each array, Steps or other part."
        raise ValueError(mistake("axis", "an int, or a prefix of tree", repr(axis), fix)) from error
    return tuple(each for each, x in zip(axes, parts, strict=True) for _ in jax.tree.leaves(x))


@overload
def minibatches(
    key: Array, tree: Mapping[str, Array], num_minibatches: int, *, axis: PyTree = 0
) -> dict[str, jax.Array]: ...
@overload
def minibatches(
    key: Array, tree: Array | Rows, num_minibatches: int, *, axis: PyTree = 0
) -> Rows: ...
def minibatches(key: Array, tree: PyTree, num_minibatches: int, *, axis: PyTree = 0) -> PyTree:
    """Shuffles every leaf alike along `axis`, and stacks equal parts on a new first axis.

    Args:
        key: Decides the order. Every order is equally likely.
        tree: Leaves that share one size `N` along `axis`.
        num_minibatches: `M`, which must divide `N`.
        axis: What to shuffle: 0 for steps, or 1 to keep the lanes of `[T, B]` whole. It may be a
            prefix of `tree`, such as `(1, 0)` for `[T, B]` steps beside a `[B, H]` carry.

    Returns:
        `[M, N / M, ...]` leaves for `axis=0`, `[M, T, N / M, ...]` for `axis=1`, and so on.

    >>> rollout = {"reward": jnp.zeros((5, 8)), "observation": jnp.zeros((5, 8, 3))}
    >>> jax.tree.map(jnp.shape, minibatches(jax.random.key(0), rollout, 4, axis=1))
    {'observation': (4, 5, 2, 3), 'reward': (4, 5, 2)}
    """
    key = as_key(key, "key")
    count = static_int(num_minibatches, "num_minibatches", minimum=1)
    tree, size = movable_rows(tree, axis)
    if size % count:
        expected = f"a divisor of the {size} rows along axis {axis}"
        fix = "For a padded last batch, use ArrayDataset with drop_remainder=False."
        raise ValueError(mistake("num_minibatches", expected, count, fix))
    return _minibatches(key, tree, size, count, _axis_of_each_leaf(axis, tree))


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _minibatches(
    key: jax.Array, tree: PyTree, size: int, count: int, axes: tuple[int, ...]
) -> PyTree:
    rows = permutation(key, size).reshape(count, size // count)
    # Unsigned indices spare JAX the check for negative ones.
    rows = rows.astype(jnp.uint32)

    def shuffled(x: jax.Array, axis: int) -> jax.Array:
        return jnp.moveaxis(x[(slice(None),) * axis + (rows,)], axis, 0)

    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, map(shuffled, leaves, axes))
