"""Choosing the rows of a pytree by flags, and moving them to another layout and back."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents._core.arrays import namespace
from jaxagents._core.devices import on_any_mesh
from jaxagents._core.eager import jit
from jaxagents._core.types import PyTree


def where(flags: Any, chosen: PyTree, otherwise: PyTree) -> PyTree:
    """`where` on every leaf, with `flags` lined up against the leading axes."""

    def select(a: Any, b: Any) -> Any:
        xp, trailing = namespace(flags, a, b), (1,) * (np.ndim(a) - np.ndim(flags))
        return xp.where(xp.reshape(flags, np.shape(flags) + trailing), a, b)

    return jax.tree.map(select, chosen, otherwise)


def spread(flags: Any, shape: tuple[int, ...]) -> Any:
    """Broadcasts `flags` to `shape`, whose leading axes are those of `flags`."""
    if flags.shape == shape:
        return flags
    lined_up = flags.reshape(flags.shape + (1,) * (len(shape) - flags.ndim))
    return namespace(flags).broadcast_to(lined_up, shape)


def mask(valid: Any, tree: PyTree) -> PyTree:
    """Zeroes the rows that are not `valid`. A select, unlike a product, lets no NaN through."""
    return where(valid, tree, jax.tree.map(lambda x: namespace(valid, x).zeros_like(x), tree))


@partial(jit, static_argnums=1)
@on_any_mesh
def take_rows(tree: PyTree, shape: tuple[int, ...], source: jax.Array, valid: jax.Array) -> PyTree:
    """From `[*shape, ...]` to `[*source.shape, ...]`, with zeros where not `valid`.

    `source` numbers the rows as if `shape` were flattened. It may hold anything where not `valid`.
    """

    def take(x: jax.Array) -> jax.Array:
        rows = jnp.asarray(x).reshape(math.prod(shape), *x.shape[len(shape) :])
        if not len(rows):
            return jnp.zeros_like(rows, shape=source.shape + rows.shape[1:])
        return rows.at[source.astype(jnp.uint32)].get(mode="clip")

    return mask(valid, jax.tree.map(take, tree))


@partial(jit, static_argnums=1)
@on_any_mesh
def put_rows(tree: PyTree, shape: tuple[int, ...], source: jax.Array, valid: jax.Array) -> PyTree:
    """The reverse of `take_rows`. Rows that were not taken come back zero."""
    size = math.prod(shape)
    target = jnp.where(valid, source, size)

    def put(x: jax.Array) -> jax.Array:
        inner = x.shape[source.ndim :]
        rows = jnp.zeros_like(x, shape=(size, *inner)).at[target].set(x, mode="drop")
        return rows.reshape(shape + inner)

    return jax.tree.map(put, tree)
