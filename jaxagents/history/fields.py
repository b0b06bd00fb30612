"""The fields of `Steps` as a plain dict: checking them, and reading their boundaries."""

from typing import Any

import jax
import numpy as np

from jaxagents._core import runs
from jaxagents._core.arrays import (
    Array,
    as_array,
    as_flags,
    as_real,
    check_leading,
    check_shape,
    namespace,
)
from jaxagents._core.errors import PyTree, mistake

Fields = dict[str, Any]

FIELDS = (
    *("observation", "action", "reward", "terminated", "truncated"),
    *("next_observation", "valid", "is_first", "extras", "info"),
)
FLAGS = ("terminated", "truncated", "valid", "is_first")
TREES = ("observation", "action", "next_observation", "extras", "info")


def checked(fields: Fields) -> Fields:
    """Converts users' values to JAX arrays, checks their shapes and fills in the default flags."""
    for name in ("reward", "terminated"):
        if fields[name] is None:
            raise TypeError(mistake(name, "one value a step", None))
    reward = _leaf(fields["reward"], "reward", as_real)
    out: Fields = dict.fromkeys(FIELDS) | {"reward": reward}
    for name in FLAGS:
        if fields[name] is not None:
            out[name] = _leaf(fields[name], name, as_flags)
    check_shape(reward, "reward", out["terminated"].shape, "terminated")
    if reward.ndim > 2:
        fix = "A reward is one number a step; merge agents into the lanes, or use jax.vmap."
        raise ValueError(mistake("reward", "shape [T] or [T, B]", reward.shape, fix))
    for name in FLAGS:
        if out[name] is not None:
            check_shape(out[name], name, reward.shape, "reward")
    for name, default in (("truncated", False), ("valid", True)):
        if out[name] is None:
            out[name] = _full_like(out["terminated"], default)
    for name in TREES:
        out[name] = as_columns(fields[name], name, reward.shape)
        check_leading(out[name], name, reward.shape, "reward")
    if out["next_observation"] is not None:
        _check_successors(out["observation"], out["next_observation"])
    # A copy, because environments reuse their NumPy buffers.
    return jax.tree.map(lambda x: jax.device_put(x.copy()) if isinstance(x, np.ndarray) else x, out)


def as_columns(tree: PyTree, name: str, shape: tuple[int, ...], convert: Any = None) -> PyTree:
    """Converts each leaf. A list of numbers cannot be a pytree of columns, so it is one column."""

    def is_column(node: Any) -> bool:
        if not (shape and isinstance(node, list)):
            return False
        if not node:
            return shape[0] == 0
        same_arrays = all(isinstance(x, np.ndarray) and x.shape == node[0].shape for x in node)
        if same_arrays and len(shape) == 1 and 1 < shape[0] <= len(node):
            fix = "Use np.stack if it holds one a step, or a tuple if each is a column."
            raise ValueError(mistake(name, "stacked steps", f"a list of {len(node)} arrays", fix))
        return np.isscalar(node[0]) or is_column(node[0])

    return jax.tree.map_with_path(
        lambda path, leaf: (convert or _leaf)(leaf, name + jax.tree_util.keystr(path)),
        tree,
        is_leaf=is_column,
    )


def continues(fields: Fields) -> Array:
    """The rows whose run goes on in the next row."""
    # A derived `is_first` only ever follows a row that already ends its run.
    done = fields["terminated"] | fields["truncated"]
    return runs.continues(fields["valid"], done, fields["is_first"])


def interrupted(fields: Fields) -> Array:
    """The last row of each run that did not terminate."""
    return fields["valid"] & ~fields["terminated"] & ~continues(fields)


def is_first_of(fields: Fields) -> Array:
    """`is_first` as given, or derived."""
    if fields["is_first"] is not None:
        return fields["is_first"]
    return runs.episode_starts(fields["valid"], fields["terminated"] | fields["truncated"])


def sealed(fields: Fields) -> Fields:
    """Writes every boundary into the flags, so that the runs stay apart wherever they are moved."""
    truncated = fields["truncated"] | interrupted(fields)
    return fields | {"truncated": truncated, "is_first": is_first_of(fields)}


def _leaf(value: Any, name: str, convert: Any = as_array) -> Any:
    return value if isinstance(value, jax.ShapeDtypeStruct) else convert(value, name)


def _full_like(flags: Any, value: bool) -> Any:
    if isinstance(flags, jax.ShapeDtypeStruct):
        return flags
    return namespace(flags).full_like(flags, value)


def _check_successors(observation: PyTree, successor: PyTree) -> None:
    shapes = [jax.tree.map(lambda x: str(x.shape), tree) for tree in (observation, successor)]
    if jax.tree.flatten(shapes[0]) != jax.tree.flatten(shapes[1]):
        fix = "Give both the same structure and shapes."
        raise ValueError(
            mistake("next_observation", f"{shapes[0]}, like observation", shapes[1], fix)
        )
