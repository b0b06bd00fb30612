"""What reading and writing Minari share: its limits, its nests, and casts that lose nothing."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxagents._core.errors import mistake
from jaxagents._core.optional import import_optional
from jaxagents._core.types import PyTree

PACKAGE = "minari[hdf5,arrow,create]"
# Arrow splits a table every 2**15 rows, and Minari takes each piece for an episode.
ARROW_STEPS = 2**15 - 1


def map_space(function: Callable[..., Any], space: Any, path: str, *trees: PyTree) -> PyTree:
    """Calls `function(path, leaf_space, *leaves)`, and nests the results in dicts and tuples."""
    spaces = import_optional("gymnasium.spaces", "Minari data")
    if isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return function(path, space, *trees)
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        expected = "a Box, Discrete, MultiDiscrete or MultiBinary space, or a Dict or Tuple of them"
        fix = "Arrays cannot hold it: record it as numbers."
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


def is_image(space: Any) -> bool:
    """Whether Minari stores this leaf as JPEG under `jpeg_encoding`."""
    storage = import_optional("minari.dataset.minari_storage", "Minari data", PACKAGE)
    return storage.is_image_space(space)


def _keys(nest: Any) -> list[Any]:
    if isinstance(nest, Mapping):
        return list(nest)
    return list(range(len(nest))) if isinstance(nest, tuple | list) else []


def cast(array: np.ndarray, dtype: Any, path: str, fix: str, rounds: bool = False) -> np.ndarray:
    """Casts to `dtype`, refusing a value that changes. With `rounds`, floats may lose digits."""
    if array.dtype == dtype:
        return array
    if array.dtype.kind in "OSUc":
        raise ValueError(mistake(path, "real numbers", f"dtype {array.dtype}"))
    with np.errstate(over="ignore", invalid="ignore"):
        result = array.astype(dtype)
        if rounds and array.dtype.kind == "f" and result.dtype == np.float32:
            lost = np.isinf(result) & np.isfinite(array)
        else:
            # Both ways: a sign can wrap there and back, and a comparison can round.
            lost = (result != array) | (result.astype(array.dtype) != array)
            lost &= (result == result) | (array == array)  # A NaN that stays one is kept.
    if lost.any():
        raise ValueError(mistake(path, f"values that fit {result.dtype}", array[lost][0], fix))
    return result
