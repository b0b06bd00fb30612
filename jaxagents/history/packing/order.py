"""Where each step goes in the packed order: runs by decreasing length, interleaved.

Step `p` of the run ranked `r` lands in row `sum(batch_sizes[:p]) + r`.
"""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import lax

from jaxagents._core import runs
from jaxagents._core.methods import Method, dispatch
from jaxagents._core.types import Array
from jaxagents.history.packing.counting_sort import by_counting


class Order(NamedTuple):
    source: jax.Array  # [N]: the row `t * B + b` behind each packed row; any row in the padding.
    batch_sizes: jax.Array  # [T]
    num_steps: jax.Array


def packed_order(valid: Array, goes_on: Array, method: Method) -> Order:
    """Orders the runs of `[T]` or `[T, B]` rows; ties go by lane, then by start."""
    chex.assert_equal_shape([valid, goes_on])
    if valid.size == 0:
        return Order(jnp.zeros(0, jnp.int32), jnp.zeros(len(valid), jnp.int32), jnp.int32(0))
    flags = (x.reshape(len(x), -1) for x in (valid, goes_on))
    return Order(*dispatch(method, by_counting, _by_sorting, *flags))


def _by_sorting(valid: jax.Array, goes_on: jax.Array) -> tuple[jax.Array, ...]:
    """One sort and three running sums, with no loop."""
    (length, lanes), size = valid.shape, valid.size
    rows = jnp.arange(size, dtype=jnp.int32)
    position = runs.positions(valid, goes_on)
    lengths = jnp.where(valid & ~goes_on, position + 1, 0).T.ravel()
    starts = (rows.reshape(valid.shape) - position * lanes).T.ravel()
    # A radix sort makes one pass for each byte of its key.
    key = (length - lengths).astype(jnp.uint16 if length < 2**16 else jnp.uint32)
    starts = lax.sort((key, starts), num_keys=1, is_stable=True)[1]

    # Rows that end no run are dropped. Sent to one bin, they would queue for its counter.
    bins = jnp.where(lengths > 0, lengths - 1, length)
    batch_sizes = lax.cumsum(
        jnp.zeros(length, jnp.int32).at[bins].add(1, mode="drop"), reverse=True
    )
    ends = lax.cumsum(batch_sizes)
    marks = jnp.zeros_like(rows).at[jnp.where(batch_sizes > 0, ends, size)].set(1, mode="drop")
    step = lax.cumsum(marks)
    rank = rows - (ends - batch_sizes).at[step].get(mode="clip")
    return starts.at[rank].get(mode="clip") + step * lanes, batch_sizes, ends[-1]
