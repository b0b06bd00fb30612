"""Choosing rows of a pytree by flags. A select, unlike a product, lets no NaN through."""

from typing import Any

import jax
import numpy as np

from jaxagents._core.arrays import namespace
from jaxagents._core.types import PyTree


def where(flags: Any, chosen: PyTree, otherwise: PyTree) -> PyTree:
    """`where` on every leaf, with `flags` lined up against the leading axes."""

    def select(a: Any, b: Any) -> Any:
        xp, trailing = namespace(flags, a, b), (1,) * (np.ndim(a) - np.ndim(flags))
        return xp.where(xp.reshape(flags, np.shape(flags) + trailing), a, b)

    return jax.tree.map(select, chosen, otherwise)


def spread(flags: Any, shape: tuple[int, ...]) -> Any:
    """Repeats `flags` along the further axes of a `shape` that they lead."""
    if flags.shape == shape:
        return flags
    lined_up = flags.reshape(flags.shape + (1,) * (len(shape) - flags.ndim))
    return namespace(flags).broadcast_to(lined_up, shape)


def mask(valid: Any, tree: PyTree) -> PyTree:
    """Zeroes the rows that are not `valid`, keeping dtypes."""
    return where(valid, tree, jax.tree.map(lambda x: namespace(valid, x).zeros_like(x), tree))
