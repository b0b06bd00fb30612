"""The one backward linear recurrence, under every target and under packing's returns.

    x[t] = term[t] + decay[t] * x[t + 1]    where goes_on[t]
    x[t] = term[t]                          elsewhere

The cut is a select, not a zero decay, so a NaN stays within its run.
"""

import math
from functools import partial
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxagents._core.methods import Method, dispatch
from jaxagents._core.runs import following, preceding

_PARALLEL_BLOCK = 8


class Link(NamedTuple):
    """The map from a later row's value to this row's. `decay` may be a scalar."""

    term: jax.Array
    decay: jax.Array
    goes_on: jax.Array

    def __call__(self, later: jax.Array) -> jax.Array:
        return self.term + self.decay * jnp.where(self.goes_on, later, 0)

    def map(self, move: Callable[[jax.Array], Any]) -> "Link":
        """Rearranges the rows; a scalar decay stays as it is."""
        return Link(*(move(x) if x.ndim else x for x in self))

    def after(self, later: "Link") -> "Link":
        """The one link that does `later`, then this."""
        decay = self.decay * jnp.where(self.goes_on, later.decay, 0)
        return Link(self(later.term), decay, self.goes_on & later.goes_on)


def solve(link: Link, method: Method) -> jax.Array:
    """Solves the recurrence over `[T, ...]` arrays. `goes_on` is False in the last row."""
    term, decay, goes_on = link
    if term.size == 0:
        return term

    def backward(link: Link) -> jax.Array:
        return dispatch(method, _sequential, _parallel, link)

    def transposed(_: object, term: jax.Array) -> jax.Array:
        forward = Link(term, preceding(decay) if decay.ndim else decay, preceding(goes_on, False))
        return jnp.flip(backward(jax.tree.map(lambda x: x[::-1] if x.ndim else x, forward)), 0)

    # As a linear solve, its gradient is one more solve, however the loops are written.
    return lax.custom_linear_solve(
        lambda x: x - decay * jnp.where(goes_on, following(x), 0),
        term,
        lambda _, term: backward(Link(term, decay, goes_on)),
        transposed,
    )


def _row(link: Link, index: jax.Array, axis: int = 0) -> Link:
    def take(x: jax.Array) -> jax.Array:
        return lax.dynamic_index_in_dim(x, index, axis, keepdims=False) if x.ndim else x

    return jax.tree.map(take, link)


def _sequential(link: Link) -> jax.Array:
    length = len(link.term)

    def step(carry, _):
        x, later, t = carry
        x = lax.dynamic_update_index_in_dim(x, _row(link._replace(term=x), t)(later), t, 0)
        return (x, lax.dynamic_index_in_dim(x, t, keepdims=False), t - 1), None

    start = (link.term, jnp.zeros_like(link.term[0]), jnp.uint32(length - 1))
    return lax.scan(step, start, length=length)[0][0]


def _parallel(link: Link) -> jax.Array:
    size, shape = _PARALLEL_BLOCK, link.term.shape
    link = link._replace(decay=jnp.broadcast_to(link.decay, shape))

    def rows(link, later):
        return lax.scan(lambda x, row: (row(x),) * 2, later, link, reverse=True, unroll=True)[1]

    if shape[0] <= size:
        return rows(link, jnp.zeros_like(link.term[0]))
    count = -(-shape[0] // size)

    def blocks(x):
        x = jnp.pad(x, [(0, count * size - shape[0])] + [(0, 0)] * (x.ndim - 1))
        return x.reshape(count, size, *shape[1:]).swapaxes(0, 1)

    link = jax.tree.map(blocks, link)
    whole, _ = lax.scan(
        lambda later, row: (row.after(later), None),
        jax.tree.map(lambda x: x[-1], link),
        jax.tree.map(lambda x: x[:-1], link),
        reverse=True,
        unroll=True,
    )
    x = rows(link, following(_parallel(whole)))
    return x.swapaxes(0, 1).reshape(count * size, *shape[1:])[: shape[0]]
