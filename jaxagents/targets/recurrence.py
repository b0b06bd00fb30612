"""The backward linear recurrence that every target solves, as do packing's returns.

    x[t] = term[t] + decay[t] * x[t + 1]    where goes_on[t]
    x[t] = term[t]                          elsewhere

A run's end is a select rather than a zero decay, so that a NaN stays within its run.
"""

from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import lax

from jaxagents._core.devices import Method, dispatch, read_row, write_row
from jaxagents._core.runs import following, preceding
from jaxagents._core.unstable import has_vmap_rules, vary_alike, with_vmap_rule

_BLOCK = 8
_LONG = 2**15  # From this many rows, one lane is solved in parts.
_PARTS = 8


class Link(NamedTuple):
    """One step of the recurrence: it gives `x[t]` from `x[t + 1]`. `decay` may be a scalar."""

    term: jax.Array
    decay: jax.Array
    goes_on: jax.Array

    def __call__(self, later: jax.Array) -> jax.Array:
        return self.term + jnp.where(self.goes_on, self.decay * later, 0)

    def map(self, move: Callable[[jax.Array], Any]) -> "Link":
        """Rearranges the rows; a scalar decay stays as it is."""
        return Link(*(move(x) if x.ndim else x for x in self))

    def row(self, t: jax.Array, axis: int = 0) -> "Link":
        return self.map(lambda x: read_row(x, t, axis))

    def joined_to(self, later: "Link") -> "Link":
        """The link across both stretches of rows: `self(later(x))`, as one step."""
        return Link(self(later.term), self.decay * later.decay, self.goes_on & later.goes_on)


def solve(link: Link, method: Method) -> jax.Array:
    """Solves the recurrence over `[T, ...]` arrays. `goes_on` is False in the last row."""
    term, decay, goes_on = vary_alike(link)
    chex.assert_equal_shape([term, goes_on])
    if term.size == 0:
        return term

    def backward(link: Link) -> jax.Array:
        return dispatch(method, _sequential, in_parallel, link)

    def transposed(_: object, term: jax.Array) -> jax.Array:
        forward = Link(term, preceding(decay) if decay.ndim else decay, preceding(goes_on, False))
        return jnp.flip(backward(forward.map(lambda x: x[::-1])), 0)

    # Declared as a linear solve, so JAX gets the gradient from one more solve and never has to
    # differentiate the loops.
    return lax.custom_linear_solve(
        lambda x: x - decay * jnp.where(goes_on, following(x), 0),
        term,
        lambda _, term: backward(Link(term, decay, goes_on)),
        transposed,
    )


def _sequential(link: Link) -> jax.Array:
    if link.term.ndim == 1 and len(link.term) >= _LONG and has_vmap_rules():
        return with_vmap_rule(_in_parts, _side_by_side)(link)
    return _row_by_row(link)


def _row_by_row(link: Link, axis: int = 0) -> jax.Array:
    """Solves from the last row back. It overwrites the terms, which spares a second array."""

    def step(carry: Any, _: None) -> tuple[Any, None]:
        x, now, t = carry
        # Written before the next row is read: the other order makes XLA copy `x`.
        x = write_row(x, t, now, axis)
        return (x, link._replace(term=x).row(t - 1, axis)(now), t - 1), None

    length = link.term.shape[axis]
    start = (link.term, lax.index_in_dim(link.term, -1, axis, False), jnp.uint32(length - 1))
    return lax.scan(step, start, length=length)[0][0]


def _in_parts(link: Link) -> jax.Array:
    """Solves one long lane, `[T]`, on a CPU.

    Each row waits for the multiply and add of the next, so one lane leaves the processor idle. Here
    the lane is cut into parts that are solved side by side, each as if nothing followed it. Then,
    from the last joint to the first, the run that crosses a joint gets the future that it missed.
    """
    length = len(link.term)
    size = -(-length // _PARTS)
    link = link.map(lambda x: jnp.pad(x, (0, size * _PARTS - length)))
    x = _row_by_row(link.map(lambda x: x.reshape(_PARTS, size)), axis=1).ravel()

    def mend(i: jax.Array, x: jax.Array) -> jax.Array:
        joint = (_PARTS - 1 - i) * size

        def add(carry: Any) -> Any:
            x, future, t = carry
            future *= link.row(t).decay
            return write_row(x, t, read_row(x, t) + future), future, t - 1

        def needs_mending(carry: Any) -> jax.Array:
            _, future, t = carry
            return (joint - t <= size) & link.row(t).goes_on & (future != 0)

        return lax.while_loop(needs_mending, add, (x, read_row(x, joint), joint - 1))[0]

    return lax.fori_loop(jnp.uint32(0), jnp.uint32(_PARTS - 1), mend, x)[:length]


def _side_by_side(_: int, batched: list[Link], link: Link) -> tuple[jax.Array, bool]:
    """Under `vmap` there are several lanes, which keep the processor busy without being cut."""
    axes = jax.tree.map(lambda is_batched: 0 if is_batched else None, batched)
    return jax.vmap(_row_by_row, axes)(link), True


def in_parallel(link: Link) -> jax.Array:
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
    x = _unrolled(blocks, following(in_parallel(whole)))
    return x.swapaxes(0, 1).reshape(count * _BLOCK, *lanes)[:length]


def _unrolled(link: Link, later: jax.Array) -> jax.Array:
    def step(later: jax.Array, t: jax.Array) -> tuple[jax.Array, jax.Array]:
        now = link.row(t)(later)
        return now, now

    times = jnp.arange(len(link.term), dtype=jnp.uint32)
    return lax.scan(step, later, times, reverse=True, unroll=True)[1]
