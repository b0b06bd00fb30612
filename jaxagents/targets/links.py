"""The steps of a backward recurrence, and the plain loop over them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxagents._core.loops import read_row, write_row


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


def row_by_row(link: Link, axis: int = 0) -> jax.Array:
    """Solves from the last row back. It overwrites the terms, which spares a second array."""

    def step(carry: Any, _: None) -> tuple[Any, None]:
        x, now, t = carry
        # Written before the next row is read: the other order makes XLA copy `x`.
        x = write_row(x, t, now, axis)
        return (x, link._replace(term=x).row(t - 1, axis)(now), t - 1), None

    length = link.term.shape[axis]
    start = (link.term, lax.index_in_dim(link.term, -1, axis, False), jnp.uint32(length - 1))
    return lax.scan(step, start, length=length)[0][0]
