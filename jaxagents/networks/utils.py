"""Merging several batch axes into one for a network, and splitting them again."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxagents._core.arrays import as_arrays, to_jax
from jaxagents._core.checks import check_leading
from jaxagents._core.eager import compiled
from jaxagents._core.errors import mistake, named_leaves, static_int, static_shape
from jaxagents._core.pytrees import serializable
from jaxagents._core.types import Tree
from jaxagents.history.steps import store_is_first

__all__ = ["BatchSquash", "flatten_batch", "unflatten_batch"]


@serializable
@jax.tree_util.register_static
class _BatchShape(tuple[int, ...]):
    """A tuple with no leaves, so that `jit` leaves its sizes as Python ints."""

    __slots__ = ()


@compiled("batch_dims")
def flatten_batch(tree: Tree, batch_dims: int) -> tuple[Tree, tuple[int, ...]]:
    """Merges the first axes of every leaf into one, for a network that takes one batch axis.

    The order is row-major, so merging `[T, B]` interleaves the lanes. To keep each episode's rows
    together, use `Steps.flatten`.

    Args:
        tree: Leaves of shape `[*batch_shape, ...]`.
        batch_dims: How many axes to merge. Zero adds an axis of size 1.

    Returns:
        Leaves of shape `[prod(batch_shape), ...]`, and `batch_shape`: a tuple that stays static
        on its way into and out of a jitted function.

    Raises:
        ValueError: The tree has no array, or its leaves do not share those axes.

    Examples:
        >>> import numpy as np
        >>> import jaxagents as ja
        >>> flat, batch_shape = ja.flatten_batch({"x": np.zeros((5, 3, 4))}, 2)
        >>> flat["x"].shape, batch_shape
        ((15, 4), (5, 3))
        >>> ja.unflatten_batch(flat["x"].sum(-1), batch_shape).shape
        (5, 3)
    """
    batch_dims = static_int(batch_dims, "batch_dims")
    tree = store_is_first(as_arrays(tree, "tree"))
    leaves = list(named_leaves(tree, "tree"))
    if not leaves:
        fix = "The batch shape is read from an array."
        raise ValueError(mistake("tree", "at least one array", repr(tree), fix))
    for path, leaf in leaves:
        if leaf.ndim < batch_dims:
            fix = "Lower batch_dims, or give this leaf its batch axes."
            expected = f"at least {batch_dims} axes"
            raise ValueError(mistake(path, expected, f"shape {leaf.shape}", fix))
    first_path, first = leaves[0]
    batch_shape = _BatchShape(first.shape[:batch_dims])
    check_leading(tree, "tree", batch_shape, first_path)
    flat = jax.tree.map(lambda x: jax.lax.collapse(jnp.asarray(x), 0, batch_dims), tree)
    return flat, batch_shape


def unflatten_batch(tree: Tree, batch_shape: Sequence[int]) -> Tree:
    """Splits the first axis of every leaf: `[prod(batch_shape), ...]` to `[*batch_shape, ...]`.

    Args:
        tree: Such as a network's outputs. Its structure, dtypes and trailing axes need not be those
            that were flattened.
        batch_shape: The second result of `flatten_batch`.

    Raises:
        ValueError: A leaf's first axis has another size.
    """
    shape = static_shape(batch_shape, "batch_shape", "Pass the second result of flattening.")
    size = math.prod(shape)
    tree = as_arrays(tree, "tree")
    for path, leaf in named_leaves(tree, "tree"):
        if leaf.shape[:1] != (size,):
            expected = f"a first axis of {size}, to split into {shape}"
            fix = "Pass the batch_shape that was returned with this batch."
            raise ValueError(mistake(path, expected, f"shape {leaf.shape}", fix))
    return jax.tree.map(lambda x: to_jax(x).reshape(shape + x.shape[1:]), tree)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class BatchSquash:
    """`flatten_batch` and `unflatten_batch` for a fixed number of batch axes, as in TF-Agents.

    It remembers nothing between calls, so `flatten` returns the shape that `unflatten` needs. It is
    also in `jaxagents.networks.utils`.

    Args:
        batch_dims: How many leading axes to merge. It is kept as the attribute `batch_dims`.

    Examples:
        >>> import numpy as np
        >>> import jaxagents as ja
        >>> squash = ja.BatchSquash(2)
        >>> flat, batch_shape = squash.flatten(np.zeros((5, 3, 4)))
        >>> flat.shape, squash.unflatten(flat, batch_shape).shape
        ((15, 4), (5, 3, 4))
    """

    batch_dims: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "batch_dims", static_int(self.batch_dims, "batch_dims"))

    def flatten(self, tree: Tree) -> tuple[Tree, tuple[int, ...]]:
        """Merges the batch axes.

        Args:
            tree: Leaves of shape `[*batch_shape, ...]`.

        Returns:
            Leaves of shape `[prod(batch_shape), ...]`, and `batch_shape`.
        """
        return flatten_batch(tree, self.batch_dims)

    def unflatten(self, tree: Tree, batch_shape: Sequence[int]) -> Tree:
        """Splits the first axis into the batch axes again.

        Args:
            tree: Leaves of shape `[prod(batch_shape), ...]`.
            batch_shape: The second result of `flatten`.
        """
        fix = "Pass the batch_shape that this BatchSquash's flatten returned."
        if len(shape := static_shape(batch_shape, "batch_shape", fix)) != self.batch_dims:
            raise ValueError(mistake("batch_shape", f"{self.batch_dims} sizes", shape, fix))
        return unflatten_batch(tree, shape)
