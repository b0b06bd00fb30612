"""A record of the values that a function names, which `jax.jit` takes for constants.

It is a flat list of *probes*, each of which reads one value again and says whether it is the same.
They are quick to run at every call, and since they start from the function, keep no object alive.
"""

import collections
import copy
import mmap
import random
import weakref
import zlib
from collections.abc import Callable, Iterator
from numbers import Number
from typing import Any

import jax
import numpy as np

from jaxagents._core.optional import is_nnx_type
from jaxagents._core.unstable import forget_narrowed
from jaxagents.compiling.names import GENERATORS, Node, Walk, attempt

_CALLBACKS = {"callback", "io_callback", "pure_callback"}
_GROWING = {"append", "appendleft", "extend", "add"}
_LOGS = (list, collections.deque, set)
_checksums: dict[int, tuple[Any, ...]] = {}  # By id, of each live array when it was last recorded.


class Snapshot:
    """The values that a walk found.

    Attributes:
        held_variables: The paths of the NNX variables in its `self`, or in a partial's arguments.
        may_log: Whether a callback of the function's may add to a list while its program runs.
    """

    def __init__(self, walk: Walk) -> None:
        nodes, calls_back = list(enumerate(walk.nodes)), bool(walk.words & _CALLBACKS)
        self._probes = [(x.parent, x.read, _test_for(x)) for _, x in nodes[1:]]
        self._paths = [x.path for _, x in nodes]
        self._numbers = {i for i, x in nodes if x.same_if != "keys" and _holds_numbers(x)}
        self._sizes = {i: len(x.value) for i, x in nodes if isinstance(x.value, _LOGS)}
        if not walk.words & _GROWING:
            self._sizes = {}
        self._sources = [
            (path, x, attempt(_position, x))
            for path, x in walk.sources.items()
            if isinstance(x, GENERATORS) or not calls_back  # A callback may read an iterator.
        ]
        self.held_variables = [x.path for _, x in nodes if x.is_bound and _has_weights(x.value)]
        self.may_log = calls_back and bool(self._sizes)

    def changed(self, function: Any) -> str | None:
        """The path of a value that is no longer the same."""
        values = [function]
        try:
            for parent, read, same in self._probes:
                if not same(value := read(values[parent]), values):
                    return self._paths[len(values)]
                values.append(value)
        except Exception:
            return self._paths[len(values)]
        return None

    def advanced(self, function: Any) -> Iterator[str]:
        """The paths of the numbers, arrays, random generators and iterators that have moved on.

        Anything else that a trace changes is taken for a cache or a log, unless it is now traced.
        """
        yield from (path for path, x, was in self._sources if attempt(_position, x) != was)
        values, logs = self._values(function), self.grown(function)
        for i, (_, _, same) in enumerate(self._probes, 1):
            matters = i in self._numbers or isinstance(values[i], jax.core.Tracer)
            if matters and self._paths[i] not in logs and not same(values[i], values):
                yield self._paths[i]

    def grown(self, function: Any) -> set[str]:
        """The paths of the lists that are now longer, if the code names a way to add to one."""
        values = self._values(function)
        lists = (i for i in self._sizes if isinstance(values[i], _LOGS))
        return {self._paths[i] for i in lists if len(values[i]) > self._sizes[i]}

    def _values(self, function: Any) -> list[Any]:
        values = [function]
        for parent, read, _ in self._probes:
            values.append(attempt(read, values[parent]))
        return values


def _test_for(node: Node) -> Callable[[Any, list[Any]], bool]:
    """Takes the value as it is now, and those of all earlier probes."""
    value, cls, twin = node.value, type(node.value), node.twin
    if twin is not None:
        return lambda now, values: now is values[twin]
    if node.same_if == "type":
        return lambda now, _: type(now) is cls
    if node.same_if != "identity":
        kept = copy.deepcopy(value) if node.same_if == "value" else value
        return lambda now, _: now is kept or (type(now) is cls and now == kept)
    if can_be_edited(value):
        total = _recorded_checksum(value)
        return lambda now, _: type(now) is cls and checksum(now) == total
    if not cls.__weakrefoffset__:
        return lambda now, _: now is value
    reference = weakref.ref(value)
    return lambda now, _: now is reference() and now is not None


def _recorded_checksum(array: np.ndarray) -> tuple[Any, ...]:
    """If the array was edited since any snapshot saw it, JAX is made to read it anew."""
    total = checksum(array)
    if id(array) not in _checksums:
        weakref.finalize(array, _checksums.pop, id(array), None)
    elif _checksums[id(array)] != total and array.dtype.kind in "fiuc":
        forget_narrowed(array)
    _checksums[id(array)] = total
    return total


def checksum(array: np.ndarray) -> tuple[Any, ...]:
    """Tells whether an array was edited in place, without a copy of it."""
    total = 0
    pieces: Any = np.nditer(array, ["external_loop", "buffered", "zerosize_ok"], buffersize=2**16)
    for piece in pieces:
        total = zlib.crc32(piece.tobytes(), total)
    return array.shape, array.dtype, total


def can_be_edited(value: Any) -> bool:
    """Whether `value` is a NumPy array whose numbers can change, through it or through its base."""
    if not isinstance(value, np.ndarray) or value.dtype.hasobject:
        return False
    return value.flags.writeable or isinstance(value.base, mmap.mmap) or can_be_edited(value.base)


def _holds_numbers(node: Node) -> bool:
    is_long_list = node.same_if == "value" and isinstance(node.value, list | collections.deque)
    is_number = isinstance(node.value, Number | jax.Array | np.ndarray)
    return is_long_list or (is_number and not isinstance(node.value, bool))


def _has_weights(value: Any) -> bool:
    is_variable = is_nnx_type(type(value), "Variable")
    return is_variable and not isinstance(value.get_raw_value(), jax.core.Tracer)


def _position(source: Any) -> object:
    """How far a random generator has come. An iterator does not tell, so it counts as moved."""
    if isinstance(source, random.Random):
        return source.getstate()
    if isinstance(source, np.random.RandomState):
        return repr(source.get_state(legacy=False))
    return repr(source.bit_generator.state) if isinstance(source, np.random.Generator) else object()
