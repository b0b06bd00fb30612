"""What the host loop needs of an environment, and a list of single ones in that form."""

import abc
import contextlib
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import jax
import numpy as np

from jaxagents import specs
from jaxagents._core.arrays import as_real, cast
from jaxagents._core.checks import check_like, check_shape, same_structure
from jaxagents._core.errors import mistake, named_leaves, static_int
from jaxagents._core.flags import as_flags
from jaxagents._core.types import PyTree

Leaves = list[np.ndarray]
Infos = Callable[[int], Any]  # Gives one lane's info, which is seldom wanted.
Result = tuple[PyTree, Any, Any, Any, Any]  # Observation, reward, terminated, truncated, info.

_BOOL = np.dtype(bool)
_SPACE = "Make the environment give what its space declares."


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
            value = np.asarray(given)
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
    if isinstance(value, float | int) or jax.tree_util.all_leaves([value]):
        return value
    return jax.tree.map(snapshot, value, is_leaf=lambda child: child is not value)


def end_flags(terminated: Any, truncated: Any, count: int) -> tuple[np.ndarray, ...]:
    """Both flags of `count` lanes, as booleans."""
    try:
        died, stopped = np.asarray(terminated), np.asarray(truncated)
        if died.dtype is stopped.dtype is _BOOL and died.shape == stopped.shape == (count,):
            return died, stopped
    except ValueError:
        pass
    rows = []
    for name, given in {"terminated": terminated, "truncated": truncated}.items():
        name, each = f"the environment's {name}", np.asarray(given, object)
        if each.shape != (count,) or any(map(np.ndim, each)):
            found = shapes_of(given) if each.ndim else "one for all"
            raise ValueError(mistake(name, "one flag a lane, of shape ()", found))
        rows.append(np.asarray(as_flags(np.asarray(given), name)))
    return tuple(rows)


def as_rewards(given: Any, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """All lanes' rewards, which must have `shape` if that is known."""
    name = "the environment's reward"
    try:
        rewards = np.asarray(given)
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
        leaf = np.asarray(given)
        if leaf.dtype.kind in "OSU":
            raise TypeError(mistake(path, "numbers", f"{given!r:.80}"))
        check_shape(leaf, path, column.shape[1:], like)
        column[lane] = cast(leaf, column.dtype, path, f"Make {like} a float too.")


def refuse_drawing(env: "HostEnv") -> None:
    """On another thread, a window may crash the process, and MuJoCo draws blank pictures."""
    for each in env.given:
        mode = getattr(each, "render_mode", None)
        if mode == "human" or (mode and hasattr(all_layers(each)[-1], "mujoco_renderer")):
            due, found = "an environment that XLA's threads can step", f"render_mode={mode!r}"
            fix = "It draws only on its own thread. Leave that out, or call collect outside jit."
            raise ValueError(mistake("collect", due, found, fix))


def all_layers(env: Any) -> list[Any]:
    """An environment's wrappers of any suite, from the outside in, and then the environment."""
    for name in ("env", "_env", "_environment", "aec_env"):
        # Not `getattr`, which a wrapper may forward; nor `vars`, which slows its every step.
        with contextlib.suppress(AttributeError):
            inner = object.__getattribute__(env, name)
            if hasattr(inner, "step") and inner is not env:
                return [env, *all_layers(inner)]
    return [env]


class HostEnv(Protocol):
    """Lanes that restart by themselves. Observations are leaves, which the loop copies at once."""

    num_envs: int
    agents: tuple[str, ...]
    observation_spec: PyTree
    action_spec: PyTree
    observations: Layout
    actions: Layout
    has_filler: bool  # A lane restarts in a step of its own, after the one that ended it.
    parts: list[Any]  # The objects that hold its state.

    @property
    def declares_reward_axes(self) -> bool:
        """Whether some layer says that a reward is more than one number."""

    @property
    def given(self) -> list[Any]:
        """The user's environments that run in this process."""

    def filler(self, expected: np.ndarray, *ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where the last step was filler, which `expected` forecast, and the next forecast."""

    def reset(self, seed: int) -> tuple[Leaves, Infos]: ...

    def step(self, action: PyTree) -> tuple[Leaves, Leaves, Any, Any, Any, Infos]:
        """`(observation to go on from, successor, reward, terminated, truncated, infos)`."""


class SingleEnv(abc.ABC):
    """One lane, with Gymnasium's results."""

    observation_spec: PyTree
    action_spec: PyTree
    agents: tuple[str, ...] = ()
    repeat: int  # How many of its own steps one action lasts.
    env: Any  # As the user gave it.
    part: Any  # The object that holds its state.

    @abc.abstractmethod
    def reset(self, seed: int | None) -> tuple[PyTree, Any]: ...

    def step(self, action: PyTree) -> Result:
        if self.repeat == 1:
            return self.env.step(action)
        return repeated(self.env.step, self.repeat, action)

    @property
    @abc.abstractmethod
    def declares_reward_axes(self) -> bool: ...

    def final_observation(self, info: Any) -> PyTree:
        """What an episode ended on, if the step with this `info` has reset by itself; else None."""
        return None


def repeated(step: Callable[[PyTree], Result], times: int, action: PyTree) -> Result:
    """Steps up to `times` or to the first end, and gives the last result with the rewards' sum."""
    total = 0.0
    for _ in range(times):
        # A copy each time, since a step may change its action in place.
        observation, reward, terminated, truncated, info = step(snapshot(action))
        total = total + np.asarray(reward, float)
        if any(np.any(flag) for flag in (terminated, truncated)):
            break
    return observation, total, terminated, truncated, info


class EnvList:
    """A `HostEnv` that steps single ones in turn, and resets each in the step that ends it."""

    has_filler = False
    watch: Callable[[], None] | None = None  # Called once all lanes have stepped, before any reset.

    def __init__(self, envs: Sequence[SingleEnv], max_episode_steps: int | None = None) -> None:
        self._envs, self.num_envs, self.parts = envs, len(envs), [env.part for env in envs]
        if len(set(map(id, self.parts))) < len(envs):
            fix = "Make each anew: [make() for _ in range(n)]."
            raise ValueError(mistake("env", "a list of separate environments", "one twice", fix))
        self.observation_spec, self.action_spec = envs[0].observation_spec, envs[0].action_spec
        self.agents = envs[0].agents
        for lane, env in enumerate(envs):
            for name in ("agents", "observation_spec", "action_spec"):
                if getattr(env, name) != getattr(self, name):
                    due = f"{getattr(self, name)}, like env[0]"
                    raise ValueError(mistake(f"env[{lane}]'s {name}", due, getattr(env, name)))
        self.observations = Layout(self.observation_spec, len(envs), "observation")
        self.actions = Layout(self.action_spec, len(envs), "action")
        self._limit = np.inf
        if max_episode_steps is not None:
            self._limit = static_int(max_episode_steps, "max_episode_steps", 1)

    @property
    def given(self) -> list[Any]:
        """Each lane's environment, as the user gave it."""
        return [single.env for single in self._envs]

    @property
    def declares_reward_axes(self) -> bool:
        return any(env.declares_reward_axes for env in self._envs)

    def filler(self, expected: np.ndarray, *ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return expected, expected

    def reset(self, seed: int) -> tuple[Leaves, Infos]:
        results = [env.reset(seed + lane) for lane, env in enumerate(self._envs)]
        self._elapsed = np.zeros(self.num_envs, int)
        return self.observations.stacked([x for x, _ in results]), lambda lane: results[lane][1]

    def step(self, action: PyTree) -> tuple[Leaves, Leaves, Any, Any, Any, Infos]:
        own = map(self.actions.nest, zip(*jax.tree.leaves(action), strict=True))
        results = [env.step(action) for env, action in zip(self._envs, own, strict=True)]
        seen, reward, terminated, truncated, infos = map(list, zip(*results, strict=True))
        died, stopped = end_flags(terminated, truncated, self.num_envs)
        if self._limit < np.inf:
            self._elapsed += 1
            stopped = stopped | (self._elapsed >= self._limit)
        ended = (died | stopped).nonzero()[0].tolist()
        for lane in ended:
            if (final := self._envs[lane].final_observation(infos[lane])) is not None:
                if self.watch:
                    due, found = "an environment that stays where it ended", "one that resets"
                    fix = "Pass the environment that it wraps, without the automatic reset."
                    raise ValueError(mistake("record", due, found, fix))
                seen[lane] = final
        observation = successor = self.observations.stacked(seen)
        if self.watch:
            self.watch()
        for lane in ended:
            reward[lane], infos[lane] = snapshot(reward[lane]), snapshot(infos[lane])
            seen[lane], self._elapsed[lane] = self._envs[lane].reset(None)[0], 0
        if ended:
            observation = self.observations.stacked(seen)
        return observation, successor, reward, died, stopped, infos.__getitem__
