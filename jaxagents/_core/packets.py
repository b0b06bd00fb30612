"""A tree of arrays as one string of bytes, since each array that a callback passes has a price."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxagents._core.types import PyTree


class ByteFormat(NamedTuple):
    """The arrays of a tree, which `to_bytes` lays end to end as bytes."""

    structure: Any
    leaves: tuple[tuple[tuple[int, ...], Any], ...]  # Shapes and dtypes.

    @classmethod
    def of(cls, tree: PyTree) -> "ByteFormat":
        leaves, structure = jax.tree.flatten(tree)
        return cls(structure, tuple((x.shape, x.dtype) for x in leaves))

    @property
    def size(self) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.leaves)

    def unpack(self, data: Any) -> PyTree:
        """The tree in the last axis of `data`. Of a NumPy array, it gives views."""
        leaves, end = [], 0
        for shape, dtype in self.leaves:
            start, end = end, end + math.prod(shape) * dtype.itemsize
            leaves.append(data[..., start:end].view(dtype).reshape(data.shape[:-1] + shape))
        return self.structure.unflatten(leaves)


@jax.jit
def to_bytes(tree: PyTree) -> jax.Array:
    return jnp.concatenate([x.ravel().view(jnp.uint8) for x in jax.tree.leaves(tree)])
