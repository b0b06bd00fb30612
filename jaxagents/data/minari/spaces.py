"""Walking a Gymnasium space beside the arrays that it describes."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxagents._core.casts import cast
from jaxagents._core.errors import mistake
from jaxagents._core.optional import import_optional
from jaxagents._core.types import PyTree


def map_space(function: Callable[..., Any], space: Any, path: str, *trees: PyTree) -> PyTree:
    """Calls `function(path, leaf_space, *leaves)`, and nests the results in dicts and tuples."""
    spaces = import_optional("gymnasium.spaces", "Minari data")
    if isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return function(path, space, *trees)
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        expected = "a Box, Discrete, MultiDiscrete or MultiBinary space, or a Dict or Tuple of them"
        fix = "Arrays cannot hold it: record it as numbers, or read the rest with observation_keys."
        raise ValueError(mistake(path, expected, f"a {type(space).__name__} space", fix))
    keys = _keys(space.spaces)
    for tree in trees:
        if set(_keys(tree)) != set(keys):
            raise ValueError(mistake(path, f"the fields {keys}", _keys(tree) or "none"))
    children = {
        key: map_space(function, space[key], f"{path}[{key!r}]", *(tree[key] for tree in trees))
        for key in keys
    }
    return children if isinstance(space, spaces.Dict) else tuple(children.values())


def leaf_pairs(space: Any, tree: PyTree) -> Iterator[tuple[Any, Any]]:
    """Each innermost space, numeric or not, with its part of `tree`."""
    if keys := _keys(getattr(space, "spaces", None)):
        for key in keys:
            yield from leaf_pairs(space[key], tree[key])
    else:
        yield space, tree


def _keys(nest: Any) -> list[Any]:
    if isinstance(nest, Mapping):
        return list(nest)
    return list(range(len(nest))) if isinstance(nest, tuple | list) else []


def check_key(key: Any, name: str) -> None:
    """Refuses a dict key that would not come back: JSON makes it a string, and HDF5 a path."""
    if not isinstance(key, str) or "/" in key or key in ("", "."):
        raise ValueError(mistake(name, "keys that are names, without '/'", repr(key), "Rename it."))


def cast_real(x: np.ndarray, dtype: Any, path: str, fix: str, rounds: bool = False) -> np.ndarray:
    """`cast`, for arrays that may hold text, objects or complex numbers, which it refuses."""
    if x.dtype.kind in "OSUc":
        raise ValueError(mistake(path, "real numbers", f"dtype {x.dtype}"))
    return cast(x, dtype, path, fix, rounds)
