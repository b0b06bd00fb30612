"""Moving the rows of a pytree to another layout, and back.

`source` numbers rows as if their leading `shape` were flattened. It may hold anything where the
new layout is not `valid`.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp

from jaxagents._core.masking import mask
from jaxagents._core.meshes import on_any_mesh
from jaxagents._core.types import PyTree


@partial(jax.jit, static_argnums=1)
@on_any_mesh
def take_rows(tree: PyTree, shape: tuple[int, ...], source: jax.Array, valid: jax.Array) -> PyTree:
    """From `[*shape, ...]` to `[*source.shape, ...]`, with zeros where not `valid`."""

    def take(x: jax.Array) -> jax.Array:
        rows = jnp.asarray(x).reshape(math.prod(shape), *x.shape[len(shape) :])
        if not len(rows):
            return jnp.zeros_like(rows, shape=source.shape + rows.shape[1:])
        return rows.at[source.astype(jnp.uint32)].get(mode="clip")

    return mask(valid, jax.tree.map(take, tree))


@partial(jax.jit, static_argnums=1)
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
