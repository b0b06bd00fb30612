"""Where each step goes in the packed order: runs by decreasing length, interleaved.

Step `p` of the run ranked `r` lands in row `sum(batch_sizes[:p]) + r`.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import sequential_vmap

from jaxagents._core import runs
from jaxagents._core.arrays import Array
from jaxagents._core.methods import Method, dispatch

_CHUNK = 16


class Order(NamedTuple):
    source: jax.Array  # [N]: the row `t * B + b` behind each packed row; any row in the padding.
    batch_sizes: jax.Array  # [T]
    num_steps: jax.Array


def packed_order(valid: Array, goes_on: Array, method: Method) -> Order:
    """Orders the runs of `[T]` or `[T, B]` rows; ties go by lane, then by start."""
    if valid.size == 0:
        return Order(jnp.zeros(0, jnp.int32), jnp.zeros(len(valid), jnp.int32), jnp.int32(0))
    flags = (x.reshape(len(x), -1) for x in (valid, goes_on))
    return dispatch(method, _by_counting, _by_sorting, *flags)


def _by_sorting(valid: jax.Array, goes_on: jax.Array) -> Order:
    """One sort and three running sums, with no loop."""
    (length, lanes), size = valid.shape, valid.size
    rows = jnp.arange(size, dtype=jnp.int32)
    position = runs.positions(valid, goes_on)
    lengths = jnp.where(valid & ~goes_on, position + 1, 0).T.ravel()
    starts = (rows.reshape(valid.shape) - position * lanes).T.ravel()
    # A radix sort makes one pass for each byte of its key.
    key = (length - lengths).astype(jnp.uint16 if length < 2**16 else jnp.uint32)
    starts = lax.sort((key, starts), num_keys=1, is_stable=True)[1]

    # Rows that end no run fall out of range, rather than contend for one counter.
    bins = jnp.where(lengths > 0, lengths - 1, length)
    batch_sizes = lax.cumsum(
        jnp.zeros(length, jnp.int32).at[bins].add(1, mode="drop"), reverse=True
    )
    ends = lax.cumsum(batch_sizes)
    marks = jnp.zeros_like(rows).at[jnp.where(batch_sizes > 0, ends, size)].set(1, mode="drop")
    step = lax.cumsum(marks)
    rank = rows - (ends - batch_sizes).at[step].get(mode="clip")
    return Order(starts.at[rank].get(mode="clip") + step * lanes, batch_sizes, ends[-1])


def _get(table: jax.Array, index: jax.Array) -> jax.Array:
    # An unsigned index spares the test for a negative one.
    return lax.dynamic_index_in_dim(table, index.astype(jnp.uint32), keepdims=False)


def _put(table: jax.Array, index: jax.Array, value: Any) -> jax.Array:
    return lax.dynamic_update_slice(table, jnp.atleast_1d(value), [index.astype(jnp.uint32)])


@sequential_vmap
def _by_counting(valid: jax.Array, goes_on: jax.Array) -> Order:
    (length, lanes), size = valid.shape, valid.size
    zero = jnp.int32(0)
    code = (valid.astype(jnp.uint8) + goes_on).T.ravel()

    def find(i, carry):
        ends, lengths, count, run = carry
        c = _get(code, i).astype(jnp.int32)
        ends, lengths = _put(ends, count, i), _put(lengths, count, run + 1)
        return ends, lengths, count + (c & 1), (run + 1) * (c >> 1)

    table = jnp.zeros(size, jnp.int32)
    ends, lengths, count, _ = lax.fori_loop(zero, jnp.int32(size), find, (table, table, zero, zero))

    def tally(k, carry):
        counts, longest = carry
        n = _get(lengths, k)
        return _put(counts, n - 1, _get(counts, n - 1) + 1), jnp.maximum(longest, n)

    counts, longest = lax.fori_loop(zero, count, tally, (jnp.zeros(length, jnp.int32), zero))

    def total(i, carry):
        sizes, above = carry
        p = longest - 1 - i
        sizes = _put(sizes, p, _get(sizes, p) + above)
        return sizes, _get(sizes, p)

    batch_sizes, _ = lax.fori_loop(zero, longest, total, (counts, zero))

    def place(i, carry):
        starts, free = carry
        k = count - 1 - i
        n = _get(lengths, k)
        free = _put(free, n - 1, _get(free, n - 1) - 1)
        first = _get(ends, k) - n + 1
        return _put(
            starts,
            _get(free, n - 1),
            lax.rem(first, jnp.int32(length)) * lanes + lax.div(first, jnp.int32(length)),
        ), free

    padded = jnp.zeros(size + _CHUNK, jnp.int32)
    starts, _ = lax.fori_loop(zero, count, place, (padded, batch_sizes))

    def emit(carry):
        source, row, p, rank = carry
        source = _put(
            source, row, lax.dynamic_slice(starts, [rank.astype(jnp.uint32)], [_CHUNK]) + p * lanes
        )
        left = _get(batch_sizes, p) - rank
        more = left > _CHUNK
        return source, row + jnp.minimum(left, _CHUNK), p + ~more, jnp.where(more, rank + _CHUNK, 0)

    source, num_steps, _, _ = lax.while_loop(
        lambda c: c[2] < longest, emit, (padded, zero, zero, zero)
    )
    return Order(source[:size], batch_sizes, num_steps)
