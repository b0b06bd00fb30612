"""Choosing rows of a pytree by flags. A select, unlike a product, lets no NaN through."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxagents._core.errors import PyTree


def where(flags: Any, chosen: PyTree, otherwise: PyTree) -> PyTree:
    """`jnp.where` on every leaf, with `flags` lined up against the leading axes."""

    def select(a: Any, b: Any) -> jax.Array:
        trailing = (1,) * (jnp.ndim(a) - jnp.ndim(flags))
        return jnp.where(jnp.reshape(flags, jnp.shape(flags) + trailing), a, b)

    return jax.tree.map(select, chosen, otherwise)


def mask(valid: Any, tree: PyTree) -> PyTree:
    """Zeroes the rows that are not `valid`, keeping dtypes."""
    return where(valid, tree, jax.tree.map(jnp.zeros_like, tree))
