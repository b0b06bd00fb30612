"""Solving the recurrence along one long lane, on a CPU.

Each row waits for the multiply and add of the next, so a single lane leaves the processor idle.
Cut into parts and solved side by side, it keeps several in flight. Each part is first solved as if
nothing followed it. Then, at each joint from the last to the first, the run that crosses the joint
gets the discounted future that it missed.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap

from jaxagents._core.loops import read_row, write_row
from jaxagents.targets.links import Link, row_by_row

_PARTS = 8


@custom_vmap
def in_parts(link: Link) -> jax.Array:
    """Solves a `[T]` link."""
    length = len(link.term)
    size = -(-length // _PARTS)
    link = link.map(lambda x: jnp.pad(x, (0, size * _PARTS - length)))
    x = row_by_row(link.map(lambda x: x.reshape(_PARTS, size)), axis=1).ravel()

    def mend(i: jax.Array, x: jax.Array) -> jax.Array:
        joint = (_PARTS - 1 - i) * size

        def add(carry: Any) -> Any:
            x, future, t = carry
            future *= link.row(t).decay
            return write_row(x, t, read_row(x, t) + future), future, t - 1

        def same_run(carry: Any) -> jax.Array:
            _, future, t = carry
            return (joint - t <= size) & link.row(t).goes_on & (future != 0)

        return lax.while_loop(same_run, add, (x, read_row(x, joint), joint - 1))[0]

    return lax.fori_loop(jnp.uint32(0), jnp.uint32(_PARTS - 1), mend, x)[:length]


@in_parts.def_vmap
def _side_by_side(_: int, batched: list[Link], link: Link) -> tuple[jax.Array, bool]:
    """Under `vmap`, the streams themselves keep the processor busy."""
    axes = jax.tree.map(lambda is_batched: 0 if is_batched else None, batched)
    return jax.vmap(row_by_row, axes)(link), True
