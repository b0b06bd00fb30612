"""The one backward linear recurrence, under every target and under packing's returns.

    x[t] = term[t] + decay[t] * x[t + 1]    where goes_on[t]
    x[t] = term[t]                          elsewhere

The cut is a select, not a zero decay, so a NaN stays within its run.
"""

from operator import itemgetter

import chex
import jax
import jax.numpy as jnp
from jax import lax

from jaxagents._core.loops import vary_alike
from jaxagents._core.methods import Method, dispatch
from jaxagents._core.runs import following, preceding
from jaxagents.targets.links import Link, row_by_row
from jaxagents.targets.long_streams import in_parts

_BLOCK = 8
_LONG = 2**15  # From this many rows, one lane is solved in parts.


def solve(link: Link, method: Method) -> jax.Array:
    """Solves the recurrence over `[T, ...]` arrays. `goes_on` is False in the last row."""
    term, decay, goes_on = vary_alike(link)
    chex.assert_equal_shape([term, goes_on])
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


def solve_forwards(link: Link, method: Method) -> jax.Array:
    """The same from the first row on: `goes_on[t]` joins row `t` to `t - 1`, and is False at 0."""
    return solve(link.map(lambda x: x[::-1]), method)[::-1]


def _sequential(link: Link) -> jax.Array:
    is_long_stream = link.term.ndim == 1 and len(link.term) >= _LONG
    return in_parts(link) if is_long_stream else row_by_row(link)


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
        return blocks.row(t).joined_to(later), None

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
