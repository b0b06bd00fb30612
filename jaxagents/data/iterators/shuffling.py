"""Random orders of rows, and shuffling a pytree into equal minibatches."""

import functools
import math
from collections.abc import Mapping
from functools import partial
from typing import Any, overload

import chex
import jax
import jax.numpy as jnp

from jaxagents._core.arrays import as_arrays
from jaxagents._core.devices import dispatch
from jaxagents._core.draws import as_key, uniform_below
from jaxagents._core.eager import compiled, jit
from jaxagents._core.errors import mistake, named_leaves, static_int
from jaxagents._core.types import Array, PyTree
from jaxagents._core.unstable import mapped_in_turn, vary_alike
from jaxagents.data.iterators.base import Arrays
from jaxagents.history.steps import store_is_first


def movable_rows(tree: PyTree, axis: PyTree, batch_dims: int = 1) -> tuple[PyTree, int]:
    """`tree` as arrays whose rows may move, and how many lie in `batch_dims` axes from `axis`."""
    tree = store_is_first(as_arrays(tree, "tree"))
    leaves = list(named_leaves(tree, "tree"))
    if not leaves:
        raise ValueError(mistake("tree", "at least one array", repr(tree)))
    axes = _axis_of_each_leaf(axis, tree)
    (first_path, first), first_axis = leaves[0], axes[0]
    batch = first.shape[first_axis : first_axis + batch_dims]
    for (path, leaf), axis in zip(leaves, axes, strict=True):
        found = f"shape {leaf.shape}"
        if leaf.ndim < axis + batch_dims:
            fix = "Give every leaf that axis. A list counts as a pytree, so stack its items."
            raise ValueError(mistake(path, f"an axis {axis + batch_dims - 1}", found, fix))
        if leaf.shape[axis : axis + batch_dims] != batch:
            rows = " by ".join(map(str, batch))
            expected = f"{rows} rows along {_name_axes(axis, batch_dims)}, like {first_path}"
            fix = "Give every leaf as many rows" + (", in one layout." if batch_dims > 1 else ".")
            raise ValueError(mistake(path, expected, found, fix))
    return tree, math.prod(batch)


def _name_axes(axis: PyTree, batch_dims: int) -> str:
    return f"axis {axis}" if batch_dims == 1 else f"the {batch_dims} axes from axis {axis}"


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
    key: Array,
    tree: Mapping[str, Array],
    num_minibatches: int,
    *,
    axis: PyTree = 0,
    batch_dims: int = 1,
) -> dict[str, jax.Array]: ...
@overload
def minibatches(
    key: Array, tree: Array | Arrays, num_minibatches: int, *, axis: PyTree = 0, batch_dims: int = 1
) -> Arrays: ...
@compiled("num_minibatches", "axis", "batch_dims")
def minibatches(
    key: Array, tree: PyTree, num_minibatches: int, *, axis: PyTree = 0, batch_dims: int = 1
) -> PyTree:
    """Shuffles every leaf alike, and stacks equal parts on a new first axis, ready for `scan`.

    `Steps` keep each row's `is_first`, wherever the row moves.

    Args:
        key: Decides the order. Every order is equally likely.
        tree: Leaves that share one size `N` along `axis`.
        num_minibatches: `M`, which must divide `N`.
        axis: What to shuffle: 0 for steps, or 1 to keep the lanes of `[T, B]` whole. It may be a
            prefix of `tree`, such as `(1, 0)` for `[T, B]` steps beside a `[B, H]` carry.
        batch_dims: How many axes, from `axis` on, are first merged into the one of size `N`. They
            must have one shape in every leaf. With 2, the rows of `[T, B]` are shuffled across both
            time and lanes.

    Returns:
        JAX arrays: `[M, N / M, ...]` for `axis=0`, `[M, T, N / M, ...]` for `axis=1`, and so on.

    Raises:
        ValueError: The leaves differ along those axes, or `M` does not divide `N`.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import jaxagents as ja
        >>> rollout = {"reward": jnp.zeros((5, 8)), "observation": jnp.zeros((5, 8, 3))}
        >>> jax.tree.map(jnp.shape, ja.minibatches(jax.random.key(0), rollout, 4, axis=1))
        {'observation': (4, 5, 2, 3), 'reward': (4, 5, 2)}
        >>> jax.tree.map(jnp.shape, ja.minibatches(jax.random.key(0), rollout, 4, batch_dims=2))
        {'observation': (4, 10, 3), 'reward': (4, 10)}
    """
    key = as_key(key, "key")
    count = static_int(num_minibatches, "num_minibatches", minimum=1)
    batch_dims = static_int(batch_dims, "batch_dims", minimum=1)
    tree, size = movable_rows(tree, axis, batch_dims)
    if size % count:
        expected = f"a divisor of the {size} rows along {_name_axes(axis, batch_dims)}"
        fix = "For a padded last batch, use ArrayDataset with drop_remainder=False."
        raise ValueError(mistake("num_minibatches", expected, count, fix))
    return _minibatches(key, tree, size, count, _axis_of_each_leaf(axis, tree), batch_dims)


@functools.partial(jit, static_argnums=(2, 3, 4, 5))
def _minibatches(
    key: jax.Array, tree: PyTree, size: int, count: int, axes: tuple[int, ...], batch_dims: int
) -> PyTree:
    rows = permutation(key, size).reshape(count, size // count)
    # Unsigned indices spare JAX the check for negative ones.
    rows = rows.astype(jnp.uint32)

    def shuffled(x: jax.Array, axis: int) -> jax.Array:
        x = x.reshape(*x.shape[:axis], size, *x.shape[axis + batch_dims :])
        return jnp.moveaxis(x[(slice(None),) * axis + (rows,)], axis, 0)

    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, map(shuffled, leaves, axes))


def permutation(key: jax.Array, size: int) -> jax.Array:
    """A uniformly random order of `range(size)`, as `[size]` int32.

    JAX shuffles by sorting random numbers, which suits accelerators, but XLA sorts slowly on a CPU.
    There the inside-out shuffle of Fisher and Yates is about ten times faster: each `i` in turn
    takes a random place up to `i`, and the number that was there moves to place `i`.

    A resumed run depends on the exact order that a key gives, so the draws must never change.
    """
    if size < 2:
        return jnp.arange(size, dtype=jnp.int32)
    return dispatch("auto", partial(_by_swapping, size), partial(_by_sorting, size), key)


def _by_sorting(size: int, key: jax.Array) -> jax.Array:
    return jax.random.permutation(*vary_alike((key, jnp.arange(size, dtype=jnp.int32))))


def _by_swapping(size: int, key: jax.Array) -> jax.Array:
    return _insert(uniform_below(key, jnp.arange(1, size + 1), size))


# Under a plain `vmap` the loop's scalar updates would become scatters, which are far slower.
@mapped_in_turn
def _insert(places: jax.Array) -> jax.Array:
    """Puts each `i` at `places[i] <= i`, and moves what was there to `i`."""
    chex.assert_rank(places, 1)
    read = partial(jax.lax.dynamic_index_in_dim, keepdims=False)

    def step(carry: Any, _: None) -> tuple[Any, None]:
        i, order, displaced = carry
        order = jax.lax.dynamic_update_index_in_dim(order, displaced, i, 0)
        order = jax.lax.dynamic_update_index_in_dim(order, i.astype(jnp.int32), read(places, i), 0)
        # Read for the next step after the writes: a read before them makes XLA copy `order`.
        return (i + 1, order, read(order, read(places, i + 1))), None

    start = jnp.uint32(0), jnp.zeros_like(places, jnp.int32), jnp.zeros_like(places, jnp.int32, ())
    return jax.lax.scan(step, start, length=len(places))[0][1]
