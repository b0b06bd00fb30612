"""Writing loops: one row at a time, and under `shard_map`, where a carry's type names devices."""

from collections.abc import Callable
from typing import Any

import jax

from jaxagents._core.types import PyTree
from jaxagents._core.unstable import in_shard_map, vary, varying_axes


def read_row(x: jax.Array, index: jax.Array, axis: int = 0) -> jax.Array:
    """`x[index]`. An unsigned index spares the test for a negative one."""
    return jax.lax.dynamic_index_in_dim(x, index, axis, keepdims=False)


def write_row(x: jax.Array, index: jax.Array, row: jax.Array, axis: int = 0) -> jax.Array:
    """`x.at[index].set(row)`, in the form that XLA does in place."""
    return jax.lax.dynamic_update_index_in_dim(x, row, index, axis)


def scan(step: Callable[..., Any], carry: PyTree, rows: PyTree) -> tuple[PyTree, PyTree]:
    """`lax.scan`, which under `shard_map` also takes a carry that starts equal on all devices."""
    while in_shard_map():
        later = jax.eval_shape(lambda c, xs: step(c, jax.tree.map(first_row, xs))[0], carry, rows)
        leaves = jax.tree.leaves(carry)
        due = [varying_axes(x) for x in jax.tree.leaves(later)]
        if all(axes <= varying_axes(x) for x, axes in zip(leaves, due, strict=True)):
            break
        carry = jax.tree.unflatten(jax.tree.structure(carry), map(vary, leaves, due))
    return jax.lax.scan(step, carry, rows)


def first_row(x: jax.Array) -> jax.Array:
    """`x[0]`, or zeros of its shape if there are no rows."""
    return x[0] if len(x) else jax.numpy.zeros_like(x, shape=x.shape[1:])
