"""Random permutations, and the minibatches cut from one."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxagents._core.arrays import as_arrays
from jaxagents._core.draws import uniform_below
from jaxagents._core.errors import mistake, named_leaves, static_int
from jaxagents._core.keys import as_key
from jaxagents._core.loops import vary_alike
from jaxagents._core.moving import store_is_first
from jaxagents._core.types import PyTree


def axis_size(tree: PyTree, axis: int) -> int:
    """The size that all leaves share along `axis`."""
    leaves = list(named_leaves(tree, "tree"))
    if not leaves:
        raise ValueError(mistake("tree", "at least one array", repr(tree)))
    first_path, first = leaves[0]
    for path, leaf in leaves:
        found = f"shape {leaf.shape}"
        if leaf.ndim <= axis:
            fix = "Give every leaf that axis. A list counts as a pytree, so stack its items."
            raise ValueError(mistake(path, f"an axis {axis}", found, fix))
        if leaf.shape[axis] != first.shape[axis]:
            expected = f"{first.shape[axis]} rows along axis {axis}, like {first_path}"
            raise ValueError(mistake(path, expected, found, "Give every leaf as many rows."))
    return first.shape[axis]


def permutation(key: jax.Array, size: int) -> jax.Array:
    """A uniformly random order of `range(size)`, as `[size]` int32."""
    if size < 2:
        return jnp.arange(size, dtype=jnp.int32)
    return jax.lax.platform_dependent(
        key,
        cpu=functools.partial(_by_swapping, size=size),
        default=lambda key: jax.random.permutation(
            *vary_alike((key, jnp.arange(size, dtype=jnp.int32)))
        ),
    )


def _by_swapping(key: jax.Array, size: int) -> jax.Array:
    """Fisher and Yates' shuffle: linear time, where XLA's CPU sort is slow."""
    return _insert(uniform_below(key, jnp.arange(1, size + 1), size))


# Mapped, the loop's scalar updates would become scatters, which are far slower.
@jax.custom_batching.sequential_vmap
def _insert(places: jax.Array) -> jax.Array:
    """Puts each `i` at `places[i] <= i`, and moves what was there to `i`."""

    def read(array: jax.Array, index: jax.Array) -> jax.Array:
        return jax.lax.dynamic_index_in_dim(array, index, keepdims=False)

    def step(carry: Any, _: None) -> tuple[Any, None]:
        i, order, displaced = carry
        order = jax.lax.dynamic_update_index_in_dim(order, displaced, i, 0)
        order = jax.lax.dynamic_update_index_in_dim(order, i.astype(jnp.int32), read(places, i), 0)
        # Read for the next step after the writes: a read before them makes XLA copy `order`.
        return (i + 1, order, read(order, read(places, i + 1))), None

    start = jnp.uint32(0), jnp.zeros_like(places, jnp.int32), jnp.zeros_like(places, jnp.int32, ())
    return jax.lax.scan(step, start, length=len(places))[0][1]


def minibatches(key: jax.Array, tree: PyTree, num_minibatches: int, *, axis: int = 0) -> PyTree:
    """Shuffles every leaf alike along `axis`, and stacks equal parts on a new first axis.

    Args:
        key: Decides the order. Every order is equally likely.
        tree: Leaves that share one size `N` along `axis`.
        num_minibatches: `M`, which must divide `N`.
        axis: What to shuffle: 0 for steps, or 1 to keep the lanes of `[T, B]` whole.

    Returns:
        `[M, N / M, ...]` leaves for `axis=0`, `[M, T, N / M, ...]` for `axis=1`, and so on.

    >>> rollout = {"reward": jnp.zeros((5, 8)), "observation": jnp.zeros((5, 8, 3))}
    >>> jax.tree.map(jnp.shape, minibatches(jax.random.key(0), rollout, 4, axis=1))
    {'observation': (4, 5, 2, 3), 'reward': (4, 5, 2)}
    """
    key = as_key(key, "key")
    count = static_int(num_minibatches, "num_minibatches", minimum=1)
    axis = static_int(axis, "axis")
    tree = store_is_first(as_arrays(tree, "tree"))
    size = axis_size(tree, axis)
    if size % count:
        expected = f"a divisor of the {size} rows along axis {axis}"
        fix = "For a padded last batch, use ArrayDataset with drop_remainder=False."
        raise ValueError(mistake("num_minibatches", expected, count, fix))
    return _minibatches(key, tree, size, count, axis)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _minibatches(key: jax.Array, tree: PyTree, size: int, count: int, axis: int) -> PyTree:
    rows = permutation(key, size).reshape(count, size // count)
    index = (slice(None),) * axis + (rows.astype(jnp.uint32),)  # unsigned: nothing to wrap
    return jax.tree.map(lambda x: jnp.moveaxis(x[index], axis, 0), tree)
