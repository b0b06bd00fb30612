"""Loops under `shard_map`, where a carry's type says which devices it varies over."""

from collections.abc import Callable
from typing import Any

import jax

from jaxagents._core.types import PyTree


def scan(step: Callable[..., Any], carry: PyTree, rows: PyTree) -> tuple[PyTree, PyTree]:
    """`lax.scan`, which under `shard_map` also takes a carry that starts equal on all devices."""
    while jax.sharding.get_abstract_mesh().manual_axes:
        later = jax.eval_shape(lambda c, xs: step(c, jax.tree.map(_row, xs))[0], carry, rows)
        leaves = jax.tree.leaves(carry)
        due = [x.manual_axis_type.varying for x in jax.tree.leaves(later)]
        if all(axes <= _varying(x) for x, axes in zip(leaves, due, strict=True)):
            break
        carry = jax.tree.unflatten(jax.tree.structure(carry), map(_vary, leaves, due))
    return jax.lax.scan(step, carry, rows)


def _row(x: jax.Array) -> jax.Array:
    return x[0] if len(x) else jax.numpy.zeros_like(x, shape=x.shape[1:])


def vary_alike(tree: PyTree) -> PyTree:
    """Makes each leaf vary over all the devices that any does. Elsewhere it does nothing."""
    axes = frozenset().union(*map(_varying, jax.tree.leaves(tree)))
    return jax.tree.map(lambda x: _vary(x, axes), tree)


def _varying(x: Any) -> frozenset[Any]:
    return jax.typeof(x).manual_axis_type.varying


def _vary(x: Any, axes: frozenset[Any]) -> Any:
    missing = tuple(axes - _varying(x))
    return jax.lax.pcast(x, missing, to="varying") if missing else x
