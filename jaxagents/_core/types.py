"""The types that annotate what users pass in."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

import jax
import numpy as np


class HasArray(Protocol):
    """Whatever NumPy can read, such as a pandas column."""

    def __array__(self) -> np.ndarray: ...


Array: TypeAlias = jax.Array | np.ndarray
ArrayLike: TypeAlias = jax.typing.ArrayLike | HasArray | Sequence["ArrayLike"]
PyTree: TypeAlias = Any
Tree = TypeVar("Tree")  # A pytree that comes back in the same containers.
