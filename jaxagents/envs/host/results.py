"""The one place where what a host environment gives is checked and copied, whatever its suite."""

import copy
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxagents import specs
from jaxagents._core.arrays import as_real, cast
from jaxagents._core.checks import check_like, check_shape, same_structure
from jaxagents._core.errors import mistake, named_leaves
from jaxagents._core.flags import as_flags
from jaxagents._core.types import PyTree

Leaves = list[np.ndarray]
Result = tuple[PyTree, Any, Any, Any, Any]  # Observation, reward, terminated, truncated, info.

# Where a step that resets by itself leaves the final observation, by one convention or another.
FINAL_KEYS = ("final_obs", "final_observation", "terminal_observation")

_BOOL = np.dtype(bool)
_SPACE = "Make the environment give what its space declares."
_INFO = (dict, Mapping, list, type(None))
_RESULTS = {
    "reset": ("observation", "info"),
    "step": ("observation", "reward", "terminated", "truncated", "info"),
}


def returned(result: Any, method: str) -> Any:
    """`result`, if it has the parts that Gymnasium's `reset` or `step` gives."""
    parts, is_sequence = _RESULTS[method], isinstance(result, (tuple, list))
    if is_sequence and len(result) == len(parts) and isinstance(result[-1], _INFO):
        return result
    kinds = ", ".join(type(x).__name__ for x in (result if is_sequence else [result]))
    fix = "Return those, with {} for no info. For the old Gym's API, wrap it with Shimmy."
    raise TypeError(mistake(f"env.{method}", f"({', '.join(parts)})", f"({kinds})", fix))


def as_numpy(given: Any) -> np.ndarray:
    """Not always a copy. A PyTorch tensor may have a gradient, be in bfloat16, or be on a GPU."""
    try:
        return np.asarray(given)
    except (TypeError, RuntimeError):
        if isinstance(given, list | tuple):
            return np.asarray([as_numpy(x) for x in given])
        if not hasattr(given, "detach"):
            raise
        given = given.detach().cpu()
        return np.asarray(given.double() if given.is_floating_point() else given)


class Layout:
    """The leaves of a nest of specs, in JAX's dtypes, with an axis for any lanes."""

    def __init__(self, spec: PyTree, num_envs: int | None, name: str) -> None:
        pairs = jax.tree.leaves_with_path(spec, specs.is_spec)
        self._structure: Any = jax.tree.structure(spec, specs.is_spec)
        lanes = () if num_envs is None else (num_envs,)
        self.shapes = [(*lanes, *leaf.shape) for _, leaf in pairs]
        self.dtypes = [jax.dtypes.canonicalize_dtype(leaf.dtype) for _, leaf in pairs]
        self._native = [leaf.dtype for _, leaf in pairs]
        self._names = [path for path, _ in named_leaves(spec, name, specs.is_spec)]
        # By key or place, so that any kind of mapping or sequence will do.
        self._getters = [list(map(_getter, path)) for path, _ in pairs]

    def nest(self, leaves: Iterable[Any]) -> PyTree:
        return self._structure.unflatten(leaves)

    def native(self, leaves: Iterable[Any]) -> PyTree:
        """A NumPy copy in the specs' own dtypes, which an environment may keep or change."""
        return self.nest(map(np.array, leaves, self._native))

    def leaves(self, batch: PyTree) -> Leaves:
        """The arrays of a nest that holds all lanes."""
        return [self._checked(i, self._pick(i, batch)) for i in range(len(self.shapes))]

    def stacked(self, lanes: Sequence[PyTree]) -> Leaves:
        """New arrays, from one nest for each lane."""
        picked = ([self._pick(i, lane) for lane in lanes] for i in range(len(self.shapes)))
        return [self._checked(i, values) for i, values in enumerate(picked)]

    def _pick(self, i: int, nest: PyTree) -> Any:
        try:
            for get in self._getters[i]:
                nest = get(nest)
        except (LookupError, TypeError, AttributeError) as error:
            found = f"a {type(nest).__name__} without it"
            raise ValueError(mistake(self._names[i], "a value", found, _SPACE)) from error
        return nest

    def _checked(self, i: int, given: Any) -> np.ndarray:
        name, shape = self._names[i], self.shapes[i]
        try:
            value = as_numpy(given)
        except ValueError as error:
            raise ValueError(mistake(name, f"shape {shape}", shapes_of(given), _SPACE)) from error
        if value.shape != shape:
            fix = _SPACE
            if value.ndim == len(shape) > 1 and value.shape[1:] == shape[1:]:
                fix += " If it is a pool, it must step all its lanes at once: leave batch_size out."
            raise ValueError(mistake(name, f"shape {shape}", value.shape, fix))
        if value.dtype == self.dtypes[i]:
            return value
        if value.dtype.kind in "OSU":
            raise TypeError(mistake(name, "numbers", f"{given!r:.80}", _SPACE))
        fix = "Correct its space, which a wrapper may have left stale, or turn on JAX's x64."
        return cast(value, self.dtypes[i], name, fix)


def _getter(key: Any) -> Callable[[Any], Any]:
    if isinstance(key, jax.tree_util.GetAttrKey):
        return operator.attrgetter(key.name)
    return operator.itemgetter(key.key if isinstance(key, jax.tree_util.DictKey) else key.idx)


def shapes_of(rows: Iterable[Any]) -> str:
    """Describes values that do not stack, for an error."""
    return f"parts of shapes {[np.asarray(row, object).shape for row in rows]}"


def snapshot(value: Any) -> Any:
    """A copy of a step's results, since a reset may fill the same arrays and dicts again."""
    if type(value) is dict:  # JAX would sort the keys, and those of an info may be of any types.
        return {key: snapshot(x) for key, x in value.items()}
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, float | int | np.generic | jax.Array):
        return value
    if hasattr(value, "__array__"):
        return value.detach().clone() if hasattr(value, "detach") else copy.deepcopy(value)
    if jax.tree_util.all_leaves([value]):
        return value
    return jax.tree.map(snapshot, value, is_leaf=lambda child: child is not value)


def end_flags(terminated: Any, truncated: Any, count: int) -> tuple[np.ndarray, ...]:
    """Both flags of `count` lanes, as booleans."""
    try:
        died, stopped = as_numpy(terminated), as_numpy(truncated)
        if died.dtype is stopped.dtype is _BOOL and died.shape == stopped.shape == (count,):
            return died, stopped
    except ValueError:
        pass
    rows = []
    for name, given in {"terminated": terminated, "truncated": truncated}.items():
        given = as_numpy(given) if hasattr(given, "detach") else given
        name, each = f"the environment's {name}", np.asarray(given, object)
        if each.shape != (count,) or any(map(np.ndim, each)):
            found = shapes_of(given) if each.ndim else "one for all"
            fix = "If it steps many lanes at once, give it a vector's num_envs and single spaces."
            raise ValueError(mistake(name, "one flag a lane, of shape ()", found, fix))
        rows.append(np.asarray(as_flags(np.asarray(given), name)))
    return tuple(rows)


def as_rewards(given: Any, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """All lanes' rewards, which must have `shape` if that is known."""
    name = "the environment's reward"
    try:
        rewards = as_numpy(given)
    except ValueError as error:
        raise ValueError(mistake(name, "one shape in all lanes", shapes_of(given))) from error
    if rewards.dtype.kind not in "biuf":
        as_real(rewards, name)
    if rewards.shape == shape:
        return rewards
    if rewards.shape[1:] == (1,):
        due = "a number, or several"
        raise ValueError(mistake(name, due, "shape (1,) in a lane", "Return reward[0]."))
    if shape is not None:
        fix = "Give one number a lane, or declare several in a reward_space or reward_spec."
        raise ValueError(mistake(name, f"shape {shape} over its lanes", rewards.shape, fix))
    return rewards


def final_in(info: Any) -> PyTree:
    """The final observation in one lane's info, or None."""
    return next((info[key] for key in FINAL_KEYS if info and key in info), None)


def one_lane(value: Any, lane: int, lanes: int) -> Any:
    """A lane's part of a vector's info, where `_name` marks the lanes that have `name`.

    What has no axis of lanes, such as a simulator's log, belongs to them all.
    """
    if isinstance(value, Mapping):
        return {
            name: one_lane(x, lane, lanes)
            for name, x in value.items()
            if not (str(name).startswith("_") and (name[1:] in value or name[1:].isdigit()))
            and (f"_{name}" not in value or value[f"_{name}"][lane])
        }
    if isinstance(value, tuple) and all(np.shape(x)[:1] == (lanes,) for x in value):
        return tuple(x[lane] for x in value)
    has_axis = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
    return value[lane] if has_axis and len(value) == lanes else value


def kept_of(info_fn: Callable[[Any], PyTree], info: Any) -> PyTree:
    """`info_fn(info)`, for the info of a step."""
    try:
        return info_fn(info)
    except KeyError as error:
        found = f"no {error} in an info with the keys {list(info)}"
        fix = f"Give a default for the steps that lack it: info.get({error}, 0.0)."
        raise ValueError(mistake("info_fn", "keys that every step has", found, fix)) from error


def keep_info(own: PyTree, kept: PyTree, columns: dict[str, np.ndarray], lane: int) -> None:
    """Writes one lane's `info_fn(info)` into `kept`, whose named leaves are the `columns`."""
    like = "its result on a reset's info"
    if not same_structure(own, kept):
        check_like(own, "info_fn(info)", kept, like)
    for (path, column), given in zip(columns.items(), jax.tree.leaves(own), strict=True):
        leaf = as_numpy(given)
        if leaf.dtype.kind in "OSU":
            raise TypeError(mistake(path, "numbers", f"{given!r:.80}"))
        check_shape(leaf, path, column.shape[1:], like)
        column[lane] = cast(leaf, column.dtype, path, f"Make {like} a float too.")
