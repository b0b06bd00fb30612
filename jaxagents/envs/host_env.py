"""What the host loop needs of an environment, and a list of single ones in that form."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import jax
import numpy as np

from jaxagents import specs
from jaxagents._core.casts import cast
from jaxagents._core.errors import mistake, named_leaves, static_int
from jaxagents._core.types import PyTree

Leaves = list[np.ndarray]
Infos = Callable[[int], Any]  # Gives one lane's info, which is seldom wanted.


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

    def empty(self, *rows: int) -> Leaves:
        return [np.empty(rows + s, d) for s, d in zip(self.shapes, self.dtypes, strict=True)]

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
        for get in self._getters[i]:
            nest = get(nest)
        return nest

    def _checked(self, i: int, value: Any) -> np.ndarray:
        value = np.asarray(value)
        if value.shape != self.shapes[i]:
            fix = "Correct its space. A pool must step all its lanes at once: leave batch_size out."
            raise ValueError(mistake(self._names[i], f"shape {self.shapes[i]}", value.shape, fix))
        if value.dtype == self.dtypes[i]:
            return value
        fix = "Correct its space, which a wrapper may have left stale, or turn on JAX's x64."
        return cast(value, self.dtypes[i], self._names[i], fix)


def _getter(key: Any) -> Callable[[Any], Any]:
    if isinstance(key, jax.tree_util.GetAttrKey):
        return operator.attrgetter(key.name)
    return operator.itemgetter(key.key if isinstance(key, jax.tree_util.DictKey) else key.idx)


def snapshot(results: PyTree) -> PyTree:
    """A copy of a step's results, since a reset may fill the same arrays and dicts again."""
    return jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, results)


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

    def reset(self, seed: int) -> tuple[Leaves, Infos]: ...

    def step(self, action: PyTree) -> tuple[Leaves, Leaves, Any, Any, Any, Infos]:
        """`(observation to go on from, successor, reward, terminated, truncated, infos)`."""


class SingleEnv(Protocol):
    """One lane, with Gymnasium's results. It never resets by itself."""

    observation_spec: PyTree
    action_spec: PyTree
    agents: tuple[str, ...]
    part: Any  # The object that holds its state.

    def reset(self, seed: int | None) -> tuple[PyTree, Any]: ...

    def step(self, action: PyTree) -> tuple[PyTree, Any, bool, bool, Any]: ...


class EnvList:
    """Steps single environments in turn, and resets each in the step that ends it."""

    has_filler = False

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

    def reset(self, seed: int) -> tuple[Leaves, Infos]:
        results = [env.reset(seed + lane) for lane, env in enumerate(self._envs)]
        self._elapsed = np.zeros(self.num_envs, int)
        return self.observations.stacked([x for x, _ in results]), lambda lane: results[lane][1]

    def step(self, action: PyTree) -> tuple[Leaves, Leaves, Any, Any, Any, Infos]:
        own = map(self.actions.nest, zip(*jax.tree.leaves(action), strict=True))
        results = [env.step(action) for env, action in zip(self._envs, own, strict=True)]
        seen, reward, terminated, truncated, infos = map(list, zip(*results, strict=True))
        observation = successor = self.observations.stacked(seen)
        self._elapsed += 1
        cut = np.logical_or(truncated, self._elapsed >= self._limit)
        for lane in (ended := np.flatnonzero(np.logical_or(terminated, cut)).tolist()):
            infos[lane] = snapshot(infos[lane])
            seen[lane], self._elapsed[lane] = self._envs[lane].reset(None)[0], 0
        if ended:
            observation = self.observations.stacked(seen)
        return observation, successor, reward, terminated, cut, infos.__getitem__
