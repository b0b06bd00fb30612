"""The packed order by a counting sort, for CPUs, where XLA's own sort is slow.

XLA compiles a loop to native code only while its body touches about a kilobyte, and updates a
table in place only if each read of it follows the write. No loop here takes a step for each row.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import sequential_vmap

_CHUNK = 16
_U = jnp.uint32  # Unsigned indices spare the test for negative ones.


# Mapped, a loop of unknown length would select over its whole carry at every step.
@sequential_vmap
def by_counting(valid: jax.Array, goes_on: jax.Array) -> tuple[jax.Array, ...]:
    """The fields of an `Order`, for `[T, B]` flags."""
    (length, lanes), size = valid.shape, valid.size
    each_run = _run_visitor(valid, goes_on)
    zero = jnp.zeros_like(goes_on, _U, shape=())

    # One table serves throughout. Entry n - 1 first counts the runs of length n; then the runs
    # that are longer, which is the next free rank; and once all are placed, it is a batch size.
    def tally(carry: Any, real: jax.Array, _: jax.Array, last: jax.Array) -> Any:
        table, longest = carry
        return _add(table, last, real), lax.max(longest, (last + 1) * real)

    table, longest = each_run(tally, (jnp.full(length, zero), zero))

    def total(i: jax.Array, carry: Any) -> Any:
        table, longer, count = carry
        table = _put(table, longest - 1 - i, longer)
        return table, longer + count, _get(table, longest - 2 - i)

    table, _, _ = lax.fori_loop(zero, longest, total, (table, zero, _get(table, longest - 1)))

    def place(carry: Any, real: jax.Array, start: jax.Array, last: jax.Array) -> Any:
        table = _add(carry[0], last, real)
        rank = lax.select(real > 0, _get(table, last) - 1, zero + size)
        return table, _put(carry[1], rank, start)

    sizes, source = each_run(place, (table, jnp.full(size + _CHUNK, zero)))

    # The starts are the first batch. Each later one is a prefix of it, some rows further on. A
    # chunk may overshoot, into rows that the next one overwrites.
    def emit(carry: Any) -> Any:
        source, starts, row, step, rank = carry
        source = lax.dynamic_update_slice(source, starts + step * lanes, [row])
        left = _get(sizes, step) - rank
        more = (left > _CHUNK).astype(_U)
        rank = (rank + _CHUNK) * more
        starts = lax.dynamic_slice(source, [rank], [_CHUNK])
        return source, starts, row + lax.min(left, _U(_CHUNK)), step + 1 - more, rank

    start = (source, source[:_CHUNK], sizes[0], zero + 1, zero)
    source, _, num_steps, _, _ = lax.while_loop(lambda carry: carry[3] < longest, emit, start)
    return tuple(x.astype(jnp.int32) for x in (source[:size], sizes, num_steps))


def _run_visitor(valid: jax.Array, goes_on: jax.Array) -> Callable[..., Any]:
    """Returns a fold of `visit(carry, real, start, last_position)` over the runs, lane by lane.

    It hops between the rows that don't go on, kept as bits. Some visits have `real` 0: no run.
    """
    length, lanes = valid.shape
    bits = min(32, length)
    stops = jnp.pad(~goes_on, [(0, -length % bits), (0, 0)]).reshape(-1, bits, lanes)
    words = (stops.astype(_U) << jnp.arange(bits, dtype=_U)[None, :, None]).sum(1, dtype=_U).ravel()
    valid, zero = valid.ravel(), jnp.zeros_like(words, shape=())

    def fold(visit: Callable[..., Any], carry: Any) -> Any:
        def hop(state: Any) -> Any:
            lane, index, word, start, carry = state
            found = word > 0
            stop = index * bits + lax.population_count(~word & (word - 1))
            real = (found & _get(valid, stop * lanes + lane)).astype(_U)
            carry = visit(carry, real, start * lanes + lane, (stop - start) * real)
            start, word = lax.select(found, stop + 1, start), word & (word - 1)
            within = (start < length).astype(_U)
            lane, index = lane + 1 - within, (index + (word == 0).astype(_U)) * within
            word = lax.select(word == 0, _get(words, index * lanes + lane), word)
            return lane, index, word, start * within, carry

        return lax.while_loop(
            lambda state: state[0] < lanes, hop, (zero, zero, words[0], zero, carry)
        )[-1]

    return fold


def _get(table: jax.Array, index: jax.Array) -> jax.Array:
    return lax.dynamic_index_in_dim(table, index, keepdims=False)


def _put(table: jax.Array, index: jax.Array, value: jax.Array) -> jax.Array:
    return lax.dynamic_update_index_in_dim(table, value, index, 0)


def _add(table: jax.Array, index: jax.Array, amount: jax.Array) -> jax.Array:
    return _put(table, index, _get(table, index) + amount)
