"""Converting and checking the values that a user gives as the fields of `Steps`."""

from collections.abc import Collection
from typing import Any, Literal

import jax
import numpy as np

from jaxagents._core.arrays import as_array, as_real, namespace, sum_dtype
from jaxagents._core.checks import STACK, check_leading, check_shape
from jaxagents._core.chunks import is_mapped
from jaxagents._core.errors import mistake, named_leaves, static_int, warn
from jaxagents._core.flags import as_flags, holds_nan, not_flags, spoil
from jaxagents._core.runs import Flags
from jaxagents._core.types import PyTree

Fields = dict[str, Any]

FIELDS: tuple[str, ...] = ("observation", "action", "reward", "terminated", "truncated")
FIELDS += ("next_observation", "valid", "is_first", "extras", "info")
FLAGS = Flags._fields
TREES = ("observation", "action", "next_observation", "extras", "info")


def checked(
    fields: Fields,
    new: Collection[str] = FIELDS,
    reward_axes: int | Literal["any"] | None = None,
    host: bool = False,
) -> Fields:
    """Converts users' values to JAX arrays, checks their shapes and fills in the default flags.

    Only the `new` fields are converted. The others are those of existing steps.
    `reward_axes` is as the user gave it, or "any" for rewards that the library has shaped.
    With `host`, NumPy arrays stay as they are, uncopied.
    """
    for name in ("reward", "terminated"):
        if fields[name] is None:
            raise TypeError(mistake(name, "one value a step", None))
    out = dict(fields)
    for name in ("reward", *FLAGS):
        if name in new and out[name] is not None:
            out[name] = _leaf(out[name], name, as_flags if name in FLAGS else as_real)
    reward, shape = out["reward"], out["terminated"].shape
    if len(shape) > 2:
        fix = "The flags are the whole environment's. Keep each agent's own in extras, or use vmap."
        raise ValueError(mistake("terminated", "shape [T] or [T, B]", shape, fix))
    _check_reward(reward, shape, reward_axes)
    for name in FLAGS:
        if out[name] is not None:
            check_shape(out[name], name, shape, "terminated")
    for name, default in (("truncated", False), ("valid", True)):
        if out[name] is None:
            out[name] = _full_like(out["terminated"], default)
    wrong = not_flags(*(fields[name] for name in FLAGS))
    if wrong is not None and not holds_nan(reward):
        reward = reward.astype(sum_dtype(reward))
    out["reward"] = spoil(wrong, reward)
    for name in TREES:
        if name in new:
            out[name] = as_columns(out[name], name, shape)
        check_leading(out[name], name, shape, "terminated")
    if out["next_observation"] is not None:
        check_successors(out["observation"], out["next_observation"])
    return out if host else out | _on_device({name: out[name] for name in new})


def own(leaf: Any) -> Any:
    """A copy of a NumPy array, which its maker may reuse. A memory map is too large to copy."""
    return leaf.copy() if isinstance(leaf, np.ndarray) and not is_mapped(leaf) else leaf


def reward_shape_of(fields: Fields) -> tuple[int, ...]:
    """The shape of one step's reward: its axes beyond those of the flags."""
    return np.shape(fields["reward"])[np.ndim(fields["terminated"]) :]


def _check_reward(reward: Any, shape: tuple[int, ...], reward_axes: Any) -> None:
    further = reward.shape[len(shape) :]
    if reward.shape[: len(shape)] != shape:
        check_shape(reward, "reward", shape, "terminated")
    elif reward_axes is None:
        # With [T] flags, a [T, B] reward more likely means that the flags lack their lanes.
        if further == (1,) or (further and len(shape) != 2):
            fix = "Drop the last axis of size 1 with `[..., 0]`."
            if further != (1,):
                fix = "If it has lanes, give the flags those too."
            fix += f" For agents or objectives, pass reward_axes={len(further)}."
            expected = f"shape {shape}, like terminated"
            raise ValueError(mistake("reward", expected, reward.shape, fix))
    elif reward_axes != "any" and static_int(reward_axes, "reward_axes") != len(further):
        expected = f"reward_axes={reward_axes} more axes than terminated's {shape}"
        raise ValueError(mistake("reward", expected, reward.shape, "Count the axes past those."))


def as_columns(tree: PyTree, name: str, shape: tuple[int, ...], convert: Any = None) -> PyTree:
    """Converts each leaf of a pytree whose leaves are to lead with `shape`.

    A list of numbers, nested or not, is one leaf. Any other list is a container, as in any pytree,
    and is refused if it plainly holds one item a step.
    """

    def is_column(node: Any) -> bool:
        if not (shape and isinstance(node, list)):
            return False
        if not node:
            return shape[0] == 0
        if _holds_steps(node, shape):
            fix = f"If it holds one item a step, {STACK} If each is a column, pass a tuple."
            raise ValueError(mistake(name, "stacked steps", f"a list of {len(node)} items", fix))
        first = next((item for item in node if item is not None), None)
        return np.isscalar(first) or is_column(first)

    return jax.tree.map_with_path(
        lambda path, leaf: (convert or _leaf)(leaf, name + jax.tree_util.keystr(path)),
        tree,
        is_leaf=is_column,
    )


def _holds_steps(items: list[Any], shape: tuple[int, ...]) -> bool:
    """Whether a list has an array, a dict or a tuple for each step, and so needs stacking."""
    if not 1 < shape[0] <= len(items) or np.isscalar(items[0]) or isinstance(items[0], list):
        return False
    if len(shape) == 1 and all(isinstance(item, np.ndarray) for item in items):
        return all(item.shape == items[0].shape for item in items)
    leaves = jax.tree.leaves(items[0])
    return any(np.shape(leaf)[: len(shape)] != shape for leaf in leaves)


def warn_of_lists(fields: Fields, shape: tuple[int, ...]) -> None:
    """Warns of a list that is read as columns, but would fit just as well as one item a step."""
    for name in TREES:
        for path, node in named_leaves(fields.get(name), name, lambda x: isinstance(x, list)):
            if isinstance(node, list) and shape and 1 < len(node) == shape[0]:
                shapes = [[np.shape(leaf) for leaf in jax.tree.leaves(item)] for item in node]
                if shapes[0] and shapes.count(shapes[0]) == len(node):
                    found = f"a list of {len(node)} items, each of which is read as a column"
                    fix = f"If it holds one item a step, {STACK} Otherwise pass a tuple."
                    warn(mistake(path, "stacked steps", found, fix))


def _leaf(value: Any, name: str, convert: Any = as_array) -> Any:
    return value if isinstance(value, jax.ShapeDtypeStruct) else convert(value, name)


def _on_device(tree: PyTree) -> PyTree:
    """NumPy's arrays are copied, because environments reuse their buffers."""
    leaves, structure = jax.tree.flatten(tree)
    copies = {i: x.copy() for i, x in enumerate(leaves) if isinstance(x, np.ndarray)}
    moved = jax.device_put(copies) if copies else {}
    return jax.tree.unflatten(structure, [moved.get(i, x) for i, x in enumerate(leaves)])


def _full_like(flags: Any, value: bool) -> Any:
    if isinstance(flags, jax.ShapeDtypeStruct):
        return flags
    return namespace(flags).full_like(flags, value)


def check_successors(observation: PyTree, successor: PyTree) -> None:
    """Checks that the two have one structure and the same shapes."""
    shapes = [jax.tree.map(lambda x: str(x.shape), tree) for tree in (observation, successor)]
    if jax.tree.flatten(shapes[0]) != jax.tree.flatten(shapes[1]):
        fix = "Give both the same structure and shapes."
        raise ValueError(
            mistake("next_observation", f"{shapes[0]}, like observation", shapes[1], fix)
        )
