"""The device's side of an iterator over a Python iterable: a chunk of batches, and a position.

A callback costs as much as dozens of small steps, so a compiled loop reads from a chunk that it
carries, and calls the host when that is used up. The host sees every position that a program
starts from, which is how it can tell that an old iterator is being used again.
"""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from jaxagents._core.errors import is_traced, mistake
from jaxagents._core.pytrees import pytree
from jaxagents._core.types import PyTree
from jaxagents._core.unstable import current_trace, is_compiling, refuse_vmap
from jaxagents.data.iterators.base import (
    DatasetIterator,
    past_the_end,
    require_eager,
    require_single,
)
from jaxagents.data.iterators.source import SOURCES, BatchForm, Source, already_read

_MAP_FIX = "One over a Python iterable cannot be mapped: map over its batch, or use ArrayDataset."


class _Cursor(NamedTuple):
    """Where an iterator stands, in its source and in its chunk. All are uint32 scalars."""

    source: Any  # its number in `SOURCES`
    position: Any  # batches used so far
    streak: Any  # how many of those the running program used, which sizes its next fetch
    row: Any  # the next one's place in the chunk
    rows: Any  # how many the chunk holds
    more: Any  # whether any follow the chunk

    def without_chunk(self) -> "_Cursor":
        """The same position, to be read from the host."""
        zero = np.uint32(0)
        more = ((self.more != 0) | (self.row < self.rows)).astype(np.uint32)
        return self._replace(streak=zero, row=zero, rows=zero, more=more)


@pytree
class HostIterator(DatasetIterator[Any]):
    """A position in a `Source`. A concrete one keeps its source alive."""

    _child_names = ("_cursor", "_chunk")

    def __init__(self, form: BatchForm | None, cursor: _Cursor, chunk: list[Any]) -> None:
        self._form, self._cursor, self._chunk = form, cursor, chunk
        self._trace = current_trace()
        self._source = None
        # JAX also unflattens shapes, axes and other stand-ins, which are left as they are.
        if isinstance(cursor, _Cursor) and all(map(_is_concrete_scalar, cursor)):
            self._cursor = _Cursor(*map(np.uint32, jax.device_get(cursor))).without_chunk()
            self._source = SOURCES.get(int(self._cursor.source))

    def __repr__(self) -> str:
        return f"HostIterator(position={self._cursor.position})"

    def _flatten(self) -> tuple[tuple[_Cursor, list[Any]], BatchForm | None]:
        return (self._cursor, self._chunk), self._form

    @classmethod
    def _unflatten(cls, form: BatchForm | None, children: tuple[Any, Any]) -> Self:
        return cls(form, *children)

    def _has_next(self) -> jax.Array:
        cursor = self._cursor
        return jnp.asarray((cursor.row < cursor.rows) | (cursor.more != 0))

    def _get_next(self, check: bool) -> tuple[Self, PyTree]:
        cursor, form = self._cursor, self._form
        require_single(cursor.position, _MAP_FIX)
        compiling = is_compiling(cursor)
        if form is None:
            if check and not compiling:
                raise StopIteration(past_the_end(0))
            fix = "An empty source gives no shapes: ask has_next first, outside compiled code."
            raise ValueError(mistake("get_next", "a batch", "the end of the data at once", fix))
        if not compiling:
            return self._next_on_host(form, check)
        # The host cannot notice that a chunk is read twice, so reuse is caught here. An iterator
        # from another trace drops its chunk and asks the host. One from this trace gets source
        # number 0, which no source has, so that using it again fails.
        if self._trace != current_trace():
            cursor = cursor.without_chunk()
        elif is_traced(cursor):
            self._cursor = cursor.without_chunk()._replace(source=np.uint32(0))
        cursor, chunk, leaves = _next_on_device(form, check, cursor, self._chunk)
        return type(self)(form, cursor, chunk), jax.tree.unflatten(form.structure, leaves)

    def _next_on_host(self, form: BatchForm, check: bool) -> tuple[Self, PyTree]:
        position = int(self._cursor.position)
        leaves, count, more = _find(self._cursor.source).take(position, 1)
        if not count:
            if check:
                raise StopIteration(past_the_end(position))
            leaves = form.zeros(1)
        cursor = self._cursor._replace(
            position=np.uint32((position + count) % 2**32), more=np.uint32(more)
        )
        batch = jax.tree.unflatten(form.structure, [leaf[0, ...].copy() for leaf in leaves])
        return type(self)(form, cursor, self._chunk), jax.device_put(batch)


def open_iterable(iterable: Iterable[PyTree]) -> HostIterator:
    """Reads the first batch, for its shapes, and returns an iterator that starts there."""
    fix = "Call dataset_iterator outside and pass the iterator in, or use an ArrayDataset."
    require_eager("Opening a Python iterable", fix)
    source = Source(iterable)
    form = source.form
    cursor = _Cursor(*map(np.uint32, (source.number, 0, 0, 0, 0, form is not None)))
    return HostIterator(form, cursor, form.zeros(form.chunk_size) if form else [])


def _is_concrete_scalar(value: Any) -> bool:
    concrete = isinstance(value, jax.Array | np.ndarray | np.generic) and not is_traced(value)
    return concrete and value.shape == () and value.dtype == np.uint32


def _find(number: Any) -> Source:
    source = SOURCES.get(int(number))
    if source is None:
        raise already_read("one that was read already, or that outlived its source")
    return source


@functools.partial(jax.jit, static_argnums=(0, 1))
def _next_on_device(
    form: BatchForm, check: bool, cursor: _Cursor, chunk: list[Any]
) -> tuple[_Cursor, list[Any], list[Any]]:
    def refill(carry: Any) -> Any:
        # Small fetches at first: a program that takes one batch reads no further ahead than eager
        # code, and a loop that fails to pass its iterator on meets the host's check at once.
        streak = jnp.minimum(cursor.streak, form.chunk_size)
        wanted = jnp.minimum(jnp.where(streak < 2, 1, 16 * streak), form.chunk_size)
        request = jnp.stack([cursor.source, cursor.position, wanted])
        like = [_split_64_bits(leaf) for leaf in form.zeros(form.chunk_size)]
        fetch = functools.partial(_fetch, form, check)
        (rows, more), fetched = io_callback(fetch, (np.zeros(2, np.uint32), like), request)
        chunk = [
            leaf if leaf.dtype == dtype else jax.lax.bitcast_convert_type(leaf, dtype)
            for leaf, dtype in zip(fetched, form.dtypes, strict=True)
        ]
        return False, jnp.uint32(0), rows, more, chunk

    cursor = refuse_vmap(cursor, mistake("iterator", "one iterator", "one under vmap", _MAP_FIX))
    needs_refill = (cursor.row >= cursor.rows) & ((cursor.more != 0) | check)
    # Runs once or not at all. A `cond` would copy the chunk at every step.
    _, row, rows, more, chunk = jax.lax.while_loop(
        lambda carry: carry[0], refill, (needs_refill, cursor.row, cursor.rows, cursor.more, chunk)
    )
    found = row < rows
    leaves = [jax.lax.dynamic_index_in_dim(leaf, row, keepdims=False) for leaf in chunk]
    leaves = [jnp.where(found, leaf, jnp.zeros_like(leaf)) for leaf in leaves]
    step = found.astype(jnp.uint32)
    cursor = _Cursor(
        cursor.source, cursor.position + step, cursor.streak + step, row + step, rows, more
    )
    return cursor, chunk, leaves


def _fetch(form: BatchForm, check: bool, request: jax.Array) -> tuple[np.ndarray, list[np.ndarray]]:
    number, position, wanted = np.asarray(request).tolist()
    leaves, count, more = _find(number).take(position, wanted)
    if check and not count:
        raise ValueError(past_the_end(position))
    chunk = form.zeros(form.chunk_size)
    for padded, leaf in zip(chunk, leaves, strict=True):
        padded[:count] = leaf
    return np.array([count, more], np.uint32), [_split_64_bits(leaf) for leaf in chunk]


def _split_64_bits(leaf: np.ndarray) -> np.ndarray:
    """Splits 64-bit numbers in two, since a callback's thread may not see `enable_x64`."""
    wide = leaf.dtype.itemsize == 8 and leaf.dtype.kind in "iuf"
    return leaf[..., None].view(np.uint32) if wide else leaf
