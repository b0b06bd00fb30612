"""The one backward linear recurrence, under every target and under packing's returns.

    x[t] = term[t] + decay[t] * x[t + 1]    where goes_on[t]
    x[t] = term[t]                          elsewhere

The cut is a select, not a zero decay, so a NaN stays within its run.
"""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import sequential_vmap

from jaxagents._core.loops import vary_alike
from jaxagents._core.methods import Method, dispatch
from jaxagents._core.runs import following, preceding

_BLOCK = 8
_LONG = 2**15


class Link(NamedTuple):
    """The map from a later row's value to this row's. `decay` may be a scalar."""

    term: jax.Array
    decay: jax.Array
    goes_on: jax.Array

    def __call__(self, later: jax.Array) -> jax.Array:
        return self.term + jnp.where(self.goes_on, self.decay * later, 0)

    def map(self, move: Callable[[jax.Array], Any]) -> "Link":
        """Rearranges the rows; a scalar decay stays as it is."""
        return Link(*(move(x) if x.ndim else x for x in self))

    def row(self, t: jax.Array) -> "Link":
        """Row `t`. An unsigned index spares the test for a negative one."""
        return self.map(lambda x: lax.dynamic_index_in_dim(x, t, keepdims=False))

    def after(self, later: "Link") -> "Link":
        """The one link that does `later`, then this."""
        return Link(self(later.term), self.decay * later.decay, self.goes_on & later.goes_on)


def solve(link: Link, method: Method) -> jax.Array:
    """Solves the recurrence over `[T, ...]` arrays. `goes_on` is False in the last row."""
    term, decay, goes_on = vary_alike(link)
    if term.size == 0:
        return term

    def backward(link: Link) -> jax.Array:
        return dispatch(method, _sequential, _parallel, link)

    def transposed(_: object, term: jax.Array) -> jax.Array:
        forward = Link(term, preceding(decay) if decay.ndim else decay, preceding(goes_on, False))
        return jnp.flip(backward(forward.map(lambda x: x[::-1])), 0)

    # As a linear solve, its gradient is one more solve, however the loops are written.
    return lax.custom_linear_solve(
        lambda x: x - decay * jnp.where(goes_on, following(x), 0),
        term,
        lambda _, term: backward(Link(term, decay, goes_on)),
        transposed,
    )


def _sequential(link: Link) -> jax.Array:
    """Overwrites the terms, which spares a CPU a second array."""
    run = _one_stream if link.term.ndim == 1 and len(link.term) >= _LONG else _row_by_row
    # Large problems are mapped one by one, which keeps each in the cache.
    return (sequential_vmap(run) if link.term.size >= _LONG else run)(link)


def _row_by_row(link: Link) -> jax.Array:
    def step(carry: Any, _: None) -> tuple[Any, None]:
        x, now, t = carry
        # Written before the next row is read: the other order makes XLA copy `x`.
        x = lax.dynamic_update_index_in_dim(x, now, t, 0)
        return (x, link._replace(term=x).row(t - 1)(now), t - 1), None

    start = (link.term, link.term[-1], jnp.uint32(len(link.term) - 1))
    return lax.scan(step, start, length=len(link.term))[0][0]


def _one_stream(link: Link) -> jax.Array:
    """A block at a time. Its links are joined first, so that only one waits on the block after."""

    def step(size: int, carry: Any, _: None) -> tuple[Any, None]:
        x, later, end = carry
        t = end - size
        block = link._replace(term=x).map(lambda y: lax.dynamic_slice_in_dim(y, t, size))
        links = [block.map(itemgetter(i)) for i in reversed(range(size))]
        joined = accumulate(links, lambda after, now: now.after(after))
        x = lax.dynamic_update_slice_in_dim(x, jnp.stack([j(later) for j in joined][::-1]), t, 0)
        return (x, lax.dynamic_index_in_dim(x, t, keepdims=False), t), None

    # XLA compiles a loop to native code only while its body touches about a kilobyte.
    size = 32 // (link.term.itemsize * (1 + link.decay.ndim))
    count, rest = divmod(len(link.term), size)
    carry = (link.term, jnp.zeros_like(link.term[0]), jnp.uint32(len(link.term)))
    carry, _ = lax.scan(partial(step, size), carry, length=count)
    return lax.scan(partial(step, 1), carry, length=rest)[0][0]


def _parallel(link: Link) -> jax.Array:
    """Folds each block into one link, solves across the blocks, and then within each.

    That is linear work, in 15 steps for each factor of 8 in `T`. They are unrolled, so that an
    accelerator fuses them rather than launch a kernel for each.
    """
    length, *lanes = link.term.shape
    if length <= _BLOCK:
        return _unrolled(link, jnp.zeros_like(link.term[0]))
    count = -(-length // _BLOCK)

    def as_lanes(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, count * _BLOCK - length)] + [(0, 0)] * len(lanes))
        return x.reshape(count, _BLOCK, *lanes).swapaxes(0, 1)

    def fold(later: Link, t: jax.Array) -> tuple[Link, None]:
        return blocks.row(t).after(later), None

    blocks, times = link.map(as_lanes), jnp.arange(_BLOCK - 1, dtype=jnp.uint32)
    whole, _ = lax.scan(fold, blocks.map(itemgetter(-1)), times, reverse=True, unroll=True)
    x = _unrolled(blocks, following(_parallel(whole)))
    return x.swapaxes(0, 1).reshape(count * _BLOCK, *lanes)[:length]


def _unrolled(link: Link, later: jax.Array) -> jax.Array:
    def step(later: jax.Array, t: jax.Array) -> tuple[jax.Array, jax.Array]:
        now = link.row(t)(later)
        return now, now

    times = jnp.arange(len(link.term), dtype=jnp.uint32)
    return lax.scan(step, later, times, reverse=True, unroll=True)[1]
