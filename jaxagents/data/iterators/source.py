"""The host's side of an iterator over a Python iterable: reading ahead, checking, handing out."""

import dataclasses
import itertools
import math
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxagents._core.arrays import as_array, is_masked
from jaxagents._core.errors import mistake, named_leaves
from jaxagents._core.types import PyTree
from jaxagents.data.iterators.base import lost_batches

# A chunk is large enough to hide a callback's cost, and small enough to copy at each one.
_CHUNK_BATCHES = 512
_CHUNK_BYTES = 2**18

# Compiled code names its source by number, so one program serves them all and keeps none alive.
SOURCES: "weakref.WeakValueDictionary[int, Source]" = weakref.WeakValueDictionary()
_numbers = itertools.count(1)


def already_read(found: str) -> ValueError:
    """The error for an iterator that is used again."""
    fix = (
        "An iterator over a Python iterable is single-use: carry on with the one that get_next "
        "returned, or use an ArrayDataset to replay. If an interrupt lost that one, open the "
        "source again."
    )
    return ValueError(mistake("iterator", "the latest position", found, fix))


@dataclasses.dataclass(frozen=True)
class BatchForm:
    """The structure, shapes and JAX dtypes that all batches of a source share."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[np.dtype, ...]

    @property
    def chunk_size(self) -> int:
        """The most batches that one fetch brings."""
        size = sum(math.prod(s) * d.itemsize for s, d in zip(self.shapes, self.dtypes, strict=True))
        return max(1, min(_CHUNK_BATCHES, _CHUNK_BYTES // max(size, 1)))

    def zeros(self, count: int) -> list[np.ndarray]:
        """The leaves of `count` stacked batches of zeros."""
        return [np.zeros((count, *s), d) for s, d in zip(self.shapes, self.dtypes, strict=True)]


class _Pending(NamedTuple):
    """Batches read ahead. Replaced whole, so that an interrupt cannot leave it half set."""

    position: int  # of the first one
    size: int
    leaves: list[np.ndarray]  # stacked


class Source:
    """A Python iterator, and the batches that were read from it but may not have been used yet.

    It stays one batch ahead, so that whether there is a next one is always known. An error takes
    the place of its batch, and is raised only when that batch is asked for.
    """

    def __init__(self, iterable: Iterable[PyTree]) -> None:
        self.number = next(_numbers)
        self.form: BatchForm | None = None  # stays None if there is no batch at all
        self._items = iter(iterable)
        self._pending = _Pending(0, 0, [])
        self._ended = False
        self._x64 = jax.dtypes.canonicalize_dtype(np.int64) == np.int64
        self._error: Exception | None = None
        SOURCES[self.number] = self
        for first in itertools.islice(self._items, 1):
            self._start(first)

    def __del__(self) -> None:
        # A program that was given the last iterator may still be running, and want batches.
        try:
            jax.effects_barrier()
        except Exception:  # a program's error belongs to its results; at exit, JAX may be gone
            return

    def _start(self, first: PyTree) -> None:
        named = list(named_leaves(first, "batch 0"))
        leaves = [np.array(as_array(leaf, path)) for path, leaf in named]
        self.form = BatchForm(
            jax.tree.structure(first),
            tuple(x.shape for x in leaves),
            tuple(x.dtype for x in leaves),
        )
        # As the source gives them, before 64-bit values are narrowed.
        self._raw_form = dataclasses.replace(
            self.form, dtypes=tuple(np.asarray(leaf).dtype for _, leaf in named)
        )
        self._paths = [path for path, _ in named_leaves(first, "")]
        self._pending = _Pending(0, 1, [leaf[None] for leaf in leaves])

    def take(self, position: int, wanted: int) -> tuple[list[np.ndarray], int, bool]:
        """Returns up to `wanted` stacked batches, their count, and whether more follow.

        Only the first counts as used. The next call's `position` tells how many others were, so
        a program that stops half way through a chunk loses none.
        """
        used = (position - self._pending.position) % 2**32  # Positions are uint32, and wrap.
        if used > self._pending.size:
            raise already_read(f"position {position}, which was read already")
        self._drop(used)
        self._read(wanted + 1 - self._pending.size)
        count = min(wanted, self._pending.size)
        if not count and self._error is not None:
            raise self._error
        leaves = [leaf[:count] for leaf in self._pending.leaves]
        more = self._pending.size > count or self._error is not None
        self._drop(min(count, 1))
        return leaves, count, more

    def _drop(self, count: int) -> None:
        position, size, leaves = self._pending
        self._pending = _Pending(position + count, size - count, [leaf[count:] for leaf in leaves])

    def _read(self, wanted: int) -> None:
        """Adds up to `wanted` batches to those pending."""
        if wanted <= 0 or self._ended or self._error is not None or self.form is None:
            return
        given, count, failure = self._raw_form, 0, None
        block = given.zeros(wanted)
        columns = list(zip(block, given.shapes, given.dtypes, self._paths, strict=True))
        # An interrupt from here on may drop a batch or finish a generator. So the error is set
        # first, and cleared only when all that was read has been kept.
        self._error = lost_batches("Reading the source")
        try:
            for item in itertools.islice(self._items, wanted):
                leaves, structure = jax.tree_util.tree_flatten(item)
                if structure != given.structure:
                    raise self._differs(count, "", given.structure, structure)
                for leaf, (column, shape, dtype, path) in zip(leaves, columns, strict=True):
                    if is_masked(leaf):
                        raise self._differs(count, path, "every value", "a masked array")
                    leaf = np.asarray(leaf)
                    if leaf.shape != shape or leaf.dtype != dtype:
                        found = f"{leaf.dtype} of shape {leaf.shape}"
                        raise self._differs(count, path, f"{dtype} of shape {shape}", found)
                    # Copied at once, since a source may fill the same array again.
                    column[count] = leaf
                count += 1
        except Exception as error:
            failure = error
        finally:
            overflow = self._append(block, count)
        self._ended = count < wanted
        self._error = failure if overflow is None else overflow

    def _name(self, row: int) -> str:
        """A batch as errors name it, from its row in the block being read."""
        return f"batch {self._pending.position + self._pending.size + row}"

    def _differs(self, row: int, path: str, expected: object, found: object) -> ValueError:
        fix = "Make all batches alike: cast them, and pad or drop a short last one."
        return ValueError(mistake(self._name(row) + path, f"{expected}, like batch 0", found, fix))

    def _append(self, block: list[np.ndarray], count: int) -> ValueError | None:
        """Appends `count` rows in JAX's dtypes. If one doesn't fit, stops and returns its error."""
        try:
            narrow = self._narrow([column[:count] for column in block], "")
        except ValueError:
            for row in range(count):
                try:
                    self._narrow([column[row : row + 1] for column in block], self._name(row))
                except ValueError as error:
                    self._append(block, row)
                    return error
            raise
        position, size, leaves = self._pending
        leaves = [np.concatenate(pair) for pair in zip(leaves, narrow, strict=True)]
        self._pending = _Pending(position, size + count, leaves)
        return None

    def _narrow(self, leaves: list[np.ndarray], name: str) -> list[Any]:
        with jax.enable_x64(self._x64):  # a callback's thread may have another setting
            return [as_array(x, name + path) for x, path in zip(leaves, self._paths, strict=True)]
