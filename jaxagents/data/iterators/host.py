"""An iterator over a Python iterable: a source on the host, and a position in it.

Each read names its position, so the source can tell when an old iterator is used again.
"""

import dataclasses
import itertools
import struct
import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents._core.arrays import as_array
from jaxagents._core.errors import is_traced, mistake, named_leaves
from jaxagents._core.packets import ByteFormat
from jaxagents._core.pytrees import STATIC, pytree
from jaxagents._core.types import PyTree
from jaxagents._core.unstable import call_host, is_compiling, refuse_vmap
from jaxagents.data.iterators.base import (
    DatasetIterator,
    lost_batches,
    past_the_end,
    require_eager,
    require_single,
)

_MAP_FIX = "One over a Python iterable cannot be mapped: map over its batch, or use ArrayDataset."
_ALIKE = "Make all batches alike: cast them, and pad or drop a short last one."
_SINGLE_USE = (
    "An iterator over a Python iterable is single-use: carry on with the one that get_next "
    "returned, or use an ArrayDataset to replay. If an interrupt lost that one, open the "
    "source again."
)
# A request is a source's number and a position. A reply begins with the next position, and
# whether there is a batch at it.
_PAIR = struct.Struct("II")
# Compiled code names its source by number, so one program serves them all and keeps none alive.
_SOURCES: "weakref.WeakValueDictionary[int, _Source]" = weakref.WeakValueDictionary()
_numbers = itertools.count(1)


@pytree
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class HostIterator(DatasetIterator[Any]):
    """Its leaves are uint32 scalars. A concrete one keeps its source alive."""

    source: Any
    position: Any
    more: Any
    format: ByteFormat | None = dataclasses.field(metadata=STATIC)  # None if there is no batch.

    def __post_init__(self) -> None:
        # JAX also unflattens shapes, axes and other stand-ins.
        number = self.source
        if isinstance(number, jax.Array | np.generic) and not (number.shape or is_traced(number)):
            vars(self)["_kept"] = _SOURCES.get(int(number))

    def __repr__(self) -> str:
        return f"HostIterator(position={self.position})"

    def _has_next(self) -> jax.Array:
        return jnp.asarray(self.more != 0)

    def _get_next(self, check: bool) -> tuple[Self, PyTree]:
        require_single(self.position, _MAP_FIX)
        compiling = is_compiling(self)
        if check and not (compiling or self.more):
            raise StopIteration(past_the_end(self.position))
        if (format := self.format) is None:
            fix = "An empty source gives no shapes: ask has_next first, outside compiled code."
            raise ValueError(mistake("get_next", "a batch", "the end of the data at once", fix))
        reply: Any
        if compiling:
            pair = jnp.stack([self.source, self.position])
            pair = refuse_vmap(pair, mistake("iterator", "one", "one under vmap", _MAP_FIX))
            answer = partial(_answer, format, check)
            reply = call_host(answer, pair.view(np.uint8), _PAIR.size + format.size)
        else:
            request = _PAIR.pack(int(self.source), int(self.position))
            reply = np.frombuffer(_answer(format, check, request), np.uint8)
        position, more = reply[: _PAIR.size].view(np.uint32)
        batch = format.unpack(reply[_PAIR.size :])
        later = dataclasses.replace(self, position=position, more=more)
        return later, batch if compiling else jax.device_put(batch)


def open_iterable(iterable: Iterable[PyTree]) -> HostIterator:
    """Reads the first batch, for its shapes, and returns an iterator that starts there."""
    fix = "Call dataset_iterator outside and pass the iterator in, or use an ArrayDataset."
    require_eager("Opening a Python iterable", fix)
    number = next(_numbers)
    _SOURCES[number] = source = _Source(iterable)
    more = np.uint32(source.format is not None)
    return HostIterator(np.uint32(number), np.uint32(0), more, source.format)


def _answer(format: ByteFormat, check: bool, request: bytes) -> bytes:
    number, position = _PAIR.unpack(request)
    if (source := _SOURCES.get(number)) is None:
        raise ValueError(mistake("iterator", "a source", "one that outlived its own", _SINGLE_USE))
    if (reply := source.take(position)) is None and check:
        raise ValueError(past_the_end(position))
    return reply or _PAIR.pack(position, False) + bytes(format.size)


class _Source:
    """A Python iterator that stays one batch ahead, so that `has_next` need read nothing.

    A batch is held as its bytes, or as None after the end. An error takes the place of its batch,
    and is raised only when that batch is asked for.
    """

    def __init__(self, iterable: Iterable[PyTree]) -> None:
        self._items, self._x64 = iter(iterable), jax.config.values["jax_enable_x64"]
        self.format: Any = None
        # The position, its batch, and the next if that has been read. It is replaced whole, so
        # that an interrupt cannot leave it half set.
        self._held: tuple[Any, ...] = (0, self._read(0))

    def __del__(self) -> None:
        # A program that was given the last iterator may still be running, and want batches.
        try:
            jax.effects_barrier()
        except Exception:  # A program's error belongs to its results, and at exit JAX may be gone.
            return

    def take(self, position: int) -> bytes | None:
        """The reply for this position, or None at the end."""
        count, batch, *ahead = self._held
        if position != count % 2**32:
            found = f"position {position}, which was read already"
            raise ValueError(mistake("iterator", "the latest position", found, _SINGLE_USE))
        if isinstance(batch, Exception):
            raise batch
        if batch is None:
            return None
        if not ahead:
            # An interrupt while reading may drop a batch or finish a generator, and leaves this.
            self._held = count, batch, lost_batches("Reading the source")
            try:
                ahead = [self._read(count + 1)]
            except Exception as error:
                ahead = [error]
        self._held = count + 1, *ahead
        return _PAIR.pack((count + 1) % 2**32, ahead[0] is not None) + batch

    def _read(self, number: int) -> bytes | None:
        """The next batch. It is copied at once, since a source may fill the same array again."""
        for item in self._items:
            leaves, structure = jax.tree_util.tree_flatten(item)
            usual = tuple(type(x) is np.ndarray and (x.shape, x.dtype) for x in leaves)
            if (structure, usual) != self.format:
                leaves = self._checked(item, f"batch {number}")
            return b"".join([x.tobytes() for x in leaves])
        return None

    def _checked(self, item: PyTree, name: str) -> list[np.ndarray]:
        """The leaves in JAX's dtypes. The first batch sets the format."""
        with jax.enable_x64(self._x64):  # A callback's thread may have another setting.
            named = {path: np.asarray(as_array(x, path)) for path, x in named_leaves(item, name)}
        found = ByteFormat.of(list(named.values()))._replace(structure=jax.tree.structure(item))
        due = self.format = self.format or found
        if found.structure != due.structure:
            raise ValueError(mistake(name, f"{due[0]}, like batch 0", found[0], _ALIKE))
        for path, *both in zip(named, due.leaves, found.leaves, strict=True):
            if both[0] != both[1]:
                wanted, got = (f"{dtype} of shape {shape}" for shape, dtype in both)
                raise ValueError(mistake(path, f"{wanted}, like batch 0", got, _ALIKE))
        return list(named.values())
