"""How JAX compares the specs in two tree structures."""

from typing import Any

import jax
import numpy as np


def _same(a: Any, b: Any) -> bool:
    """Equality that also suits the arrays and containers that a subclass may hold."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, np.ndarray | jax.Array):
        return a.dtype == b.dtype and np.array_equal(a, b)
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return bool(a == b)


class _TreeKey:
    """Stands for a spec in a tree structure.

    A spec's own `==` can overlook its name and how its bounds are spelled. The jit cache must
    not, or it would hand back one spec for another. Pickled tree structures name this class.
    """

    __slots__ = ("spec",)

    def __init__(self, spec: Any) -> None:
        self.spec = spec

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _TreeKey):
            return False
        return self.spec is other.spec or _same(vars(self.spec), vars(other.spec))

    def __hash__(self) -> int:
        return hash((self.spec.shape, self.spec.dtype, self.spec.name))

    def __repr__(self) -> str:
        return repr(self.spec)
