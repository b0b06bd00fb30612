"""Walking a Gymnasium space beside the arrays that it describes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxagents._core.arrays import cast
from jaxagents._core.errors import mistake
from jaxagents._core.optional import import_optional
from jaxagents._core.types import PyTree
from jaxagents.specs import conversions


def map_space(function: Callable[..., Any], space: Any, path: str, *trees: PyTree) -> PyTree:
    """Calls `function(path, leaf_space, *leaves)`, and nests the results in dicts and tuples."""
    spaces = import_optional("gymnasium.spaces", "Minari data")
    numeric = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary

    def visit(path: str, leaf: Any, *parts: PyTree) -> Any:
        if isinstance(leaf, numeric):
            return function(path, leaf, *parts)
        expected = "a Box, Discrete, MultiDiscrete or MultiBinary space, or a Dict or Tuple of them"
        fix = "Arrays cannot hold it: record it as numbers, or read the rest with observation_keys."
        raise ValueError(mistake(path, expected, f"a {type(leaf).__name__} space", fix))

    return conversions.map_space(visit, space, spaces.Dict | spaces.Tuple, path, trees)


def check_key(key: Any, name: str) -> None:
    """Refuses a dict key that would not come back: JSON makes it a string, and HDF5 a path."""
    if not isinstance(key, str) or "/" in key or key in ("", "."):
        raise ValueError(mistake(name, "keys that are names, without '/'", repr(key), "Rename it."))


def cast_real(x: np.ndarray, dtype: Any, path: str, fix: str, rounds: bool = False) -> np.ndarray:
    """`cast`, for arrays that may hold text, objects or complex numbers, which it refuses."""
    if x.dtype.kind in "OSUc":
        raise ValueError(mistake(path, "real numbers", f"dtype {x.dtype}"))
    return cast(x, dtype, path, fix, rounds)
