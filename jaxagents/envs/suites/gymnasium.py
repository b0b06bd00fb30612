"""Gymnasium: single environments, and vector ones in any auto-reset mode, ALE and EnvPool too."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from jaxagents import specs
from jaxagents._core.errors import mistake
from jaxagents._core.optional import import_optional
from jaxagents._core.rows import where
from jaxagents._core.types import PyTree
from jaxagents.envs.host.collector import HostCollector
from jaxagents.envs.host.env import (
    Infos,
    Layout,
    Leaves,
    Result,
    SingleEnv,
    all_layers,
    end_flags,
    snapshot,
)
from jaxagents.envs.suites.ale import Games
from jaxagents.envs.suites.common import is_a

_ATTEMPTS = 100
_UNWRAP = "Pass the JAX environment itself, with num_envs."
_USE_LIST = "Pass a list of single environments: [make() for _ in range(n)]."
# Where a step that resets by itself leaves the final observation, by one convention or another.
_FINAL_KEYS = ("final_obs", "final_observation", "terminal_observation")


class GymnasiumCollector(HostCollector):
    """Collects from a Gymnasium vector environment, as `Collector` does.

    In next-step mode, the filler row after each episode has `valid=False`.
    """

    def __init__(self, vector_env: Any, *, info_fn: Callable[[Any], PyTree] | None = None) -> None:
        super().__init__(Vector(vector_env, info_fn is not None), info_fn)


class Single(SingleEnv):
    """One environment, with any wrappers."""

    def __init__(self, env: Any, repeat: int) -> None:
        _refuse_inner_resets(env)
        # Not `unwrapped`, which for Jumanji's wrapper is a stateless object that lanes may share.
        self.env, self.part, self.repeat = env, _gymnasium_layers(env)[-1], repeat
        self.observation_spec = specs.from_gymnasium(env.observation_space)
        self.action_spec = specs.from_gymnasium(env.action_space)

    def reset(self, seed: int | None) -> tuple[PyTree, Any]:
        return self.env.reset(seed=seed)

    @property
    def declares_reward_axes(self) -> bool:
        return _declares_reward_axes(self.env)

    def final_observation(self, info: Any) -> PyTree:
        for key in _FINAL_KEYS:
            if isinstance(info, dict) and key in info:
                *outer, _ = _gymnasium_layers(self.env)
                if wrappers := list(filter(_may_change_observations, outer)):
                    due = f"wrappers that change info[{key!r}] as they do the observation"
                    found = f"{_names(wrappers)} around an environment that resets by itself"
                    fix = f"Leave out the automatic reset. For gymnax: {_UNWRAP}"
                    raise ValueError(mistake("env", due, found, fix))
                return info[key]
        return None


class Vector:
    """A `HostEnv`. `keeps_info` says whether anything will read the infos."""

    agents: tuple[str, ...] = ()

    def __init__(self, env: Any, keeps_info: bool) -> None:
        vector = import_optional("gymnasium", "GymnasiumCollector").vector
        if not isinstance(env, vector.VectorEnv):
            fix = "Make one with gymnasium.make_vec(name, num_envs), or use envs.make_collector."
            raise TypeError(mistake("vector_env", "a VectorEnv", type(env).__name__, fix))
        _refuse_unfit(env.unwrapped)
        # The metadata is shared between instances, and may be another's. That of `VectorEnv`
        # itself is shared by every class that has none, and ALE writes its own mode there.
        declared = {} if env.metadata is vector.VectorEnv.metadata else env.metadata
        mode = getattr(env.unwrapped, "autoreset_mode", None) or declared.get("autoreset_mode")
        if mode is None:
            fix = "Set env.unwrapped.autoreset_mode to a gymnasium.vector.AutoresetMode."
            raise ValueError(mistake("vector_env", "an auto-reset mode", None, fix))
        self._env, self._mode, self._keeps_info = env, vector.AutoresetMode(mode).name, keeps_info
        self.has_filler = self._mode == "NEXT_STEP"
        self.num_envs, self.parts = env.num_envs, [env.unwrapped]
        self.observation_spec = specs.from_gymnasium(env.single_observation_space)
        self.action_spec = specs.from_gymnasium(env.single_action_space)
        self.observations = Layout(self.observation_spec, env.num_envs, "observation")
        self.actions = Layout(self.action_spec, env.num_envs, "action")
        self._reset_keys: set[str] = set()

    @property
    def given(self) -> list[Any]:
        return [self._env, *getattr(self._env.unwrapped, "envs", ())]

    @property
    def declares_reward_axes(self) -> bool:
        return _declares_reward_axes(self._env)

    def reset(self, seed: int) -> tuple[Leaves, Infos]:
        env, errors = self._env, import_optional("gymnasium.error", "GymnasiumCollector")
        fix = "Its workers are out of step. Call close(terminate=True), and make a new one."
        pipes, workers = (getattr(env.unwrapped, x, ()) for x in ("parent_pipes", "processes"))
        if pipes and (None in pipes or not all(worker.is_alive() for worker in workers)):
            raise ValueError(mistake("vector_env", "running workers", "one that has stopped", fix))
        # EnvPool takes its seed when it is made, and warns of any other.
        options = {} if is_a(env.unwrapped, "envpool", "EnvPoolMixin") else {"seed": seed}
        try:
            with self._beneath:
                observation, info = env.reset(**options)
        except errors.AlreadyPendingCallError as error:
            found = "one that was interrupted in mid-step"
            raise ValueError(mistake("vector_env", "an idle environment", found, fix)) from error
        if self.has_filler and not getattr(env.unwrapped, "shared_memory", True):
            self._use_up_pending_resets()
            with self._beneath:
                observation, info = env.reset(**options)
        leaves = self.observations.leaves(observation)
        self._reset_keys = {key for lane in range(self.num_envs) for key in _one_lane(info, lane)}
        return leaves, partial(_one_lane, info)

    def step(self, action: PyTree) -> tuple[Leaves, Leaves, Any, Any, Any, Infos]:
        if (beneath := self._beneath).overrides:
            with beneath:
                seen, reward, terminated, truncated, info = self._env.step(action)
        else:
            seen, reward, terminated, truncated, info = self._env.step(action)
        terminated, truncated = end_flags(terminated, truncated, self.num_envs)
        observation = successor = self.observations.leaves(seen)
        if info and self._mode != "SAME_STEP":
            self._refuse_other_resets(info)
        if self._mode == "SAME_STEP":
            beneath.compare(seen, info)
            ended = np.logical_or(terminated, truncated)
            if beneath.games:  # Where a game goes on, ALE leaves its final_obs unwritten.
                ended &= beneath.games.restarted
            if ended.any():
                successor = where(ended, self._final_observations(info, ended), observation)
        elif self._mode == "DISABLED" and (ended := np.logical_or(terminated, truncated)).any():
            results = snapshot((successor, reward, terminated, truncated, info))
            successor, reward, terminated, truncated, info = results
            fresh, _ = self._env.reset(options=_ResetMask(ended.copy()))
            observation = where(ended, self.observations.leaves(fresh), successor)
        return observation, successor, reward, terminated, truncated, partial(self._info, info)

    def filler(self, expected: np.ndarray, *ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        beneath = self._beneath
        if beneath.games:
            return beneath.games.restarted, beneath.games.will_restart
        return expected, (ends[0] | ends[1] if beneath.ended is None else beneath.ended)

    @cached_property
    def _beneath(self) -> "_Beneath":
        return _Beneath(self._env, self._mode == "SAME_STEP", self._keeps_info)

    def _refuse_other_resets(self, info: Any) -> None:
        """Refuses lanes that reset by themselves, in another way than the vector's mode says."""
        keys = info if isinstance(info, dict) else info[0]
        for key in _FINAL_KEYS:
            if key in keys:
                found = f"info[{key!r}], from a reset in the same step"
                fix = f"Correct its autoreset_mode. If the lanes reset by themselves: {_USE_LIST}"
                raise ValueError(mistake("vector_env", f"the mode {self._mode}", found, fix))

    def _final_observations(self, info: Any, ended: np.ndarray) -> Leaves:
        lanes = np.where(ended, np.arange(len(ended)), ended.argmax())
        listed = isinstance(info, list)
        keys = info[lanes[0]] if listed else info
        if "final_obs" not in keys:
            fix = f"Correct its autoreset_mode, or: {_USE_LIST}"
            raise ValueError(mistake("vector_env", "info['final_obs'] at an end", "none", fix))
        if inner := [key for key in _FINAL_KEYS if key in keys.get("final_info", ())]:
            found = f"info[{inner[0]!r}] from a lane that resets by itself"
            raise ValueError(mistake("vector_env", "one automatic reset", found, _USE_LIST))
        finals = [info[i]["final_obs"] if listed else info["final_obs"][i] for i in lanes]
        return self.observations.stacked(finals)

    def _info(self, info: Any, lane: int) -> dict[str, Any]:
        own = _one_lane(info, lane)
        if "final_info" not in own:
            return own
        # The outer info is then the reset's, apart from what vector wrappers have added to it.
        wrapped = self._env is not self._env.unwrapped
        added = {k: x for k, x in own.items() if wrapped and k not in self._reset_keys}
        return (
            added
            | {k: own[k] for k in own.keys() & {"final_obs", "final_info"}}
            | own["final_info"]
        )

    def _use_up_pending_resets(self) -> None:
        """Without shared memory, an async worker that was due to reset stays so after `reset`."""
        for _ in range(_ATTEMPTS):
            if not np.any(self._env.step(self._env.action_space.sample())[2:4]):
                return
        fix = "Pass shared_memory=True, or choose another autoreset_mode."
        raise ValueError(mistake("vector_env", "a step in which no lane ends", "none", fix))


class _Beneath:
    """What the innermost vector does in a step, where its wrappers or its infos would hide it.

    Attributes:
        overrides: Methods that stand in for that vector's own inside a `with`, and only there.
        games: What follows ALE's games, if that is the vector.
        ended: The lanes that it ended in the last step, if a wrapper may have ended others.
    """

    ended: np.ndarray | None = None

    def __init__(self, env: Any, same_step: bool, keeps_info: bool) -> None:
        *wrappers, self._base = _gymnasium_layers(env)
        self.overrides: dict[str, Callable[..., Any]] = {}
        self.games = None
        if is_a(self._base, "ale_py", "AtariVectorEnv"):
            self.games = Games(self._base, same_step, keeps_info)
            self.overrides = {"reset": self.games.reset, "step": self.games.step}
        elif keeps_info:
            self.overrides["_add_info"] = partial(_add_whole_info, self._base._add_info)
        if same_step and is_a(self._base, "gymnasium", "SyncVectorEnv"):
            add = self.overrides.get("_add_info", self._base._add_info)
            self.overrides["_add_info"] = partial(_add_copied_final, add)
        self._suspects = list(filter(_may_change_observations, wrappers))
        if same_step and self._suspects:
            step = self.overrides.get("step", self._base.step)
            self.overrides["step"] = partial(self._watched, step)
        elif self._suspects and not self.games:
            self.overrides["step"] = partial(self._noting_ends, self._base.step)
        self._raw: Any = None  # A step's observation and final ones, before any wrapper.
        self._changes_observations = self._changes_finals = False

    def __enter__(self) -> None:
        self._own = {x: vars(self._base)[x] for x in self.overrides if x in vars(self._base)}
        for name, method in self.overrides.items():
            setattr(self._base, name, method)

    def __exit__(self, *_: object) -> None:
        for name in self.overrides:
            delattr(self._base, name)
        for name, method in self._own.items():
            setattr(self._base, name, method)

    def compare(self, observation: PyTree, info: Any) -> None:
        """Refuses wrappers that have changed the observation, but not the final ones beside it."""
        if self._raw is None:
            return
        raw, finals = self._raw
        self._raw = None
        self._changes_observations |= not _equal(observation, raw)
        for lane, (final, copy) in finals.items():
            found = _one_lane(info, lane).get("final_obs")
            # A wrapper that passed it through a function gives a new object, even if equal.
            self._changes_finals |= not (_equal(found, copy) and _same_memory(found, final))
        if finals and self._changes_observations and not self._changes_finals:
            due = "wrappers that change info['final_obs'] as they do the observation"
            fix = "Wrap each single environment instead, or use the mode NextStep or Disabled."
            raise ValueError(mistake("vector_env", due, _names(self._suspects), fix))

    def _noting_ends(self, step: Callable[[PyTree], Result], actions: PyTree) -> Result:
        results = step(actions)
        self.ended = np.logical_or(results[2], results[3])
        return results

    def _watched(self, step: Callable[[PyTree], Result], actions: PyTree) -> Result:
        results = observation, _, terminated, truncated, info = step(actions)
        if not self._changes_finals:
            ended = np.logical_or(terminated, truncated) & ("final_obs" in info)
            finals = {lane: info["final_obs"][lane] for lane in np.flatnonzero(ended).tolist()}
            self._raw = snapshot(observation), {i: (x, snapshot(x)) for i, x in finals.items()}
        return results


class _ResetMask(dict[str, Any]):
    """Options that every wrapper can pop the mask from. With a dict, only the innermost gets it."""

    def __init__(self, mask: np.ndarray) -> None:
        super().__init__(reset_mask=mask)

    def pop(self, key: str, *default: Any) -> Any:
        return self.get(key, *default)

    def __reduce__(self) -> Any:
        return dict, ()  # What workers get, since they need not import this class.


def _refuse_unfit(base: Any) -> None:
    """Refuses the vectors that are known not to step each lane once, with its own results."""
    name, lanes = type(base).__name__, base.num_envs
    config = base.config if is_a(base, "envpool", "EnvPoolMixin") else {}
    is_ale = is_a(base, "ale_py", "AtariVectorEnv")
    if is_a(base, "gymnax", "GymnaxToVectorGymWrapper") or is_a(base, "brax", "VectorGymWrapper"):
        due, found, fix = "one of Gymnasium's auto-reset modes", name, _UNWRAP
    elif is_a(base, "gymnasium", "FunctionalJaxVectorEnv"):
        due, found = "lanes that all step", f"{name}, which freezes them while one resets"
        fix = _USE_LIST
    elif (players := config.get("max_num_players", 1)) > 1:
        due, found, fix = "one player a lane", players, "For several, use pgx or PettingZoo."
    elif (size := base.batch_size if is_ale else config.get("batch_size", lanes)) != lanes:
        due, found, fix = f"all {lanes} lanes in each step", size, "Leave batch_size out."
    else:
        for lane in getattr(base, "envs", ()):
            _refuse_inner_resets(lane)
        return
    raise ValueError(mistake("vector_env", due, found, fix))


def _refuse_inner_resets(env: Any) -> None:
    for layer in all_layers(env):
        if is_a(layer, "jumanji", "AutoResetWrapper") or is_a(layer, "brax", "GymWrapper"):
            found = f"{type(layer).__name__}, which loses it"
            raise ValueError(mistake("env", "each episode's final observation", found, _UNWRAP))


def _gymnasium_layers(env: Any) -> list[Any]:
    """Gymnasium's wrappers from the outside in, and then the environment in them."""
    is_wrapper = is_a(env, "gymnasium", "Wrapper", "VectorWrapper")
    return [env, *_gymnasium_layers(env.env)] if is_wrapper else [env]


def _may_change_observations(wrapper: Any) -> bool:
    """Any `step` but Gymnasium's may. Its own that do are of these kinds, or in these modules."""
    kinds = "ObservationWrapper", "VectorObservationWrapper", "AtariPreprocessing"
    module = getattr(wrapper.step, "__module__", "")
    is_stock = module.startswith("gymnasium.") and not module.endswith("_observation")
    return not is_stock or is_a(wrapper, "gymnasium", *kinds)


def _declares_reward_axes(env: Any) -> bool:
    """MO-Gymnasium's environments have a `reward_space`."""
    names = "reward_space", "single_reward_space"
    spaces = (getattr(layer, name, None) for layer in _gymnasium_layers(env) for name in names)
    return any(getattr(space, "shape", ()) for space in spaces)


def _names(wrappers: list[Any]) -> str:
    return " or ".join(type(wrapper).__name__ for wrapper in wrappers)


def _equal(a: PyTree, b: PyTree) -> bool:
    a, b = jax.tree.leaves(a), jax.tree.leaves(b)
    return len(a) == len(b) and all(map(partial(np.array_equal, equal_nan=True), a, b))


def _same_memory(a: PyTree, b: PyTree) -> bool:
    pairs = zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True)
    return all(x is y or np.may_share_memory(x, y) for x, y in pairs)


def _add_whole_info(add: Callable[..., Any], infos: Any, info: Any, lane: int) -> Any:
    """Gymnasium batches a key in its first lane's type, which would cut a later float to an int."""
    for key, value in info.items():
        held = infos.get(key)
        if isinstance(held, np.ndarray) and np.isscalar(value) | hasattr(value, "dtype"):
            dtype = np.asarray(value).dtype
            if dtype != held.dtype and {dtype.kind, held.dtype.kind} <= set("biuf"):
                infos[key] = held.astype(np.promote_types(held.dtype, dtype))
    return add(infos, info, lane)


def _add_copied_final(add: Callable[..., Any], infos: Any, info: Any, lane: int) -> Any:
    """Gymnasium keeps the final observation uncopied, and the lane's reset may fill it again."""
    return add(infos, snapshot(info) if "final_obs" in info else info, lane)


def _one_lane(info: Any, lane: int) -> dict[str, Any]:
    """Undoes Gymnasium's batching of infos, where `_name` marks the lanes that have `name`."""
    if isinstance(info, list):
        return info[lane]
    return {
        name: _one_lane(value, lane) if isinstance(value, dict) else value[lane]
        for name, value in info.items()
        if not (name.startswith("_") and name[1:] in info)
        and (f"_{name}" not in info or info[f"_{name}"][lane])
    }
