"""Where each step goes in the packed order: runs by decreasing length, interleaved.

Step `p` of the run ranked `r` lands in row `sum(batch_sizes[:p]) + r`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import lax

from jaxagents._core import runs
from jaxagents._core.devices import Method, dispatch, read_row, write_row
from jaxagents._core.types import Array
from jaxagents._core.unstable import mapped_in_turn

_CHUNK = 16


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
    return Order(*dispatch(method, _by_counting, _by_sorting, *flags))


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

    # Rows that end no run are dropped. Counting them in a spare bin would be slow on a GPU, whose
    # threads take turns to add to one number.
    bins = jnp.where(lengths > 0, lengths - 1, length)
    batch_sizes = lax.cumsum(
        jnp.zeros(length, jnp.int32).at[bins].add(1, mode="drop"), reverse=True
    )
    ends = lax.cumsum(batch_sizes)
    opens = jnp.zeros_like(rows).at[jnp.where(batch_sizes > 0, ends, size)].set(1, mode="drop")
    step = lax.cumsum(opens)
    rank = rows - (ends - batch_sizes).at[step].get(mode="clip")
    return starts.at[rank].get(mode="clip") + step * lanes, batch_sizes, ends[-1]


# Under a plain `vmap`, a loop of unknown length would select over its whole carry at every step.
@mapped_in_turn
def _by_counting(valid: jax.Array, goes_on: jax.Array) -> tuple[jax.Array, ...]:
    """The fields of an `Order` for `[T, B]` flags, on a CPU, where XLA's own sort is slow.

    Three passes: count the runs of each length; give each run its rank, longest first; then write
    out each batch of the packed order as the first batch, moved some rows on. No pass takes a step
    for each row: the first two hop from run to run, and the third copies in chunks.

    XLA compiles a loop to native code only while its body touches about a kilobyte, and updates a
    table in place only if each read of it follows the write. That shapes every loop here.
    """
    (length, lanes), size = valid.shape, valid.size
    for_each_run = _run_visitor(valid, goes_on)
    zero = jnp.zeros_like(goes_on, jnp.uint32, shape=())

    def count(carry: Any, is_run: jax.Array, _: jax.Array, last: jax.Array) -> Any:
        counts, longest = carry
        return _add(counts, last, is_run), lax.max(longest, (last + 1) * is_run)

    counts, longest = for_each_run(count, (jnp.full(length, zero), zero))

    # The first rank for a length is the number of longer runs. It overwrites that length's count.
    def total(i: jax.Array, carry: Any) -> Any:
        ranks, longer, this_many = carry
        ranks = write_row(ranks, longest - 1 - i, longer)
        return ranks, longer + this_many, read_row(ranks, longest - 2 - i)

    ranks = lax.fori_loop(zero, longest, total, (counts, zero, read_row(counts, longest - 1)))[0]

    def place(carry: Any, is_run: jax.Array, start: jax.Array, last: jax.Array) -> Any:
        ranks = _add(carry[0], last, is_run)
        rank = lax.select(is_run > 0, read_row(ranks, last) - 1, zero + size)
        return ranks, write_row(carry[1], rank, start)

    # Afterwards, a length's next free rank is the number of runs at least that long: a batch size.
    sizes, source = for_each_run(place, (ranks, jnp.full(size + _CHUNK, zero)))

    # A chunk may overshoot its batch, into rows that the next one overwrites.
    def copy_chunk(carry: Any) -> Any:
        source, starts, row, step, rank = carry
        source = lax.dynamic_update_slice(source, starts + step * lanes, [row])
        left = read_row(sizes, step) - rank
        more = (left > _CHUNK).astype(jnp.uint32)
        rank = (rank + _CHUNK) * more
        starts = lax.dynamic_slice(source, [rank], [_CHUNK])
        return source, starts, row + lax.min(left, jnp.uint32(_CHUNK)), step + 1 - more, rank

    start = (source, source[:_CHUNK], sizes[0], zero + 1, zero)
    source, _, num_steps, _, _ = lax.while_loop(lambda carry: carry[3] < longest, copy_chunk, start)
    return tuple(x.astype(jnp.int32) for x in (source[:size], sizes, num_steps))


def _run_visitor(valid: jax.Array, goes_on: jax.Array) -> Callable[..., Any]:
    """Returns a fold of `visit(carry, is_run, start, last_position)` over the runs, lane by lane.

    The rows that don't go on are kept as bits, and it hops from one set bit to the next. A visit
    to padding or to an empty word has `is_run` 0.
    """
    length, lanes = valid.shape
    bits = min(32, length)
    stops = jnp.pad(~goes_on, [(0, -length % bits), (0, 0)]).reshape(-1, bits, lanes)
    places = jnp.arange(bits, dtype=jnp.uint32)[None, :, None]
    words = (stops.astype(jnp.uint32) << places).sum(1, dtype=jnp.uint32).ravel()
    valid, zero = valid.ravel(), jnp.zeros_like(words, shape=())

    def fold(visit: Callable[..., Any], carry: Any) -> Any:
        def hop(state: Any) -> Any:
            lane, index, word, start, carry = state
            found = word > 0
            stop = index * bits + lax.population_count(~word & (word - 1))  # The lowest set bit.
            is_run = (found & read_row(valid, stop * lanes + lane)).astype(jnp.uint32)
            carry = visit(carry, is_run, start * lanes + lane, (stop - start) * is_run)
            start, word = lax.select(found, stop + 1, start), word & (word - 1)
            in_lane = (start < length).astype(jnp.uint32)
            lane, index = lane + 1 - in_lane, (index + (word == 0).astype(jnp.uint32)) * in_lane
            word = lax.select(word == 0, read_row(words, index * lanes + lane), word)
            return lane, index, word, start * in_lane, carry

        start = (zero, zero, words[0], zero, carry)
        return lax.while_loop(lambda state: state[0] < lanes, hop, start)[-1]

    return fold


def _add(table: jax.Array, index: jax.Array, amount: jax.Array) -> jax.Array:
    return write_row(table, index, read_row(table, index) + amount)
