"""Gymnasium: single environments, and vector ones in any auto-reset mode, ALE and EnvPool too.

- In next-step mode, the default, a filler row with `valid=False` follows each episode. None follows
  an end that only a wrapper of the vector has made.
- In same-step mode there is no filler, and the final observation comes from the info.
- With auto-reset disabled there is no filler, and the collector resets the lanes that ended, by
  `options["reset_mask"]`.

A vector class of your own states its mode in an `autoreset_mode` attribute, or in a `metadata` dict
of its own. Whatever resets in the same step, be it a vector or a single environment, must leave the
final observation in its info, as `"final_obs"`, `"final_observation"` or `"terminal_observation"`.
A vector's may be by lane, or laid out like its observation.

EnvPool takes its seed when it is made, and `init`'s key does not change it.

These would give wrong steps, and are refused with what to do instead:

- A wrapper of a same-step vector that changes the observation but not `info["final_obs"]`.
- A single environment that resets by itself: in a vector, in `record`, or under a wrapper that may
  change its observation.
- A same-step `AsyncVectorEnv` whose lanes refill one array. To tell, the collector makes one more
  lane and takes a few steps.
- The vectors of `phys2d/` environments, which freeze all lanes while one resets.
- gymnax's vector wrapper, Brax's Gym wrappers, and Jumanji's auto-reset.
- ALE or EnvPool with a `batch_size` below `num_envs`, whose steps are of other lanes each time.
- EnvPool's dm_env flavour, and its games of several players.
"""

import contextlib
import inspect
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
from jaxagents.envs.host import results
from jaxagents.envs.host.collector import HostCollector
from jaxagents.envs.host.env import Infos, SingleEnv, all_layers, require_separate
from jaxagents.envs.host.results import (
    FINAL_KEYS,
    Layout,
    Leaves,
    Result,
    as_numpy,
    final_in,
    returned,
    snapshot,
)
from jaxagents.envs.suites import simulators
from jaxagents.envs.suites.ale import Games
from jaxagents.envs.suites.common import is_a, names_of

_ATTEMPTS = 100
_STOCK = ("SyncVectorEnv", "AsyncVectorEnv")
_UNWRAP = "Pass the JAX environment itself, with num_envs."
_USE_LIST = "Pass a list of single environments: [make() for _ in range(n)]."
_GIVE_FINAL = (
    f"Give it under one of {FINAL_KEYS}, or correct the autoreset_mode. In Isaac Lab set "
    "cfg.compute_final_obs=True, in mjlab cfg.auto_reset=False, and put ManiSkill in its "
    "ManiSkillVectorEnv."
)


class GymnasiumCollector(HostCollector):
    """A collector for a Gymnasium vector. `make_collector` gives one, and is the usual way.

    The methods are those of `BaseCollector`, but a vector cannot `record`.

    Args:
        vector_env: In any auto-reset mode. In next-step mode, the filler row after each episode has
            `valid=False`.
        info_fn: Picks what to keep of one lane's `info`; by default nothing.

    Raises:
        TypeError: `vector_env` is not a vector.
        ValueError: It states no auto-reset mode, or its steps would be wrong.
    """

    def __init__(self, vector_env: Any, *, info_fn: Callable[[Any], PyTree] | None = None) -> None:
        super().__init__(Vector(vector_env, info_fn is not None), info_fn)


class Single(SingleEnv):
    """One environment, with any wrappers."""

    _last_info = _last_final = None

    def __init__(self, env: Any, repeat: int) -> None:
        _refuse_inner_resets(env)
        # Not `unwrapped`, which for Jumanji's wrapper is a stateless object that lanes may share.
        self.env, self.part, self.repeat = env, _gymnasium_layers(env)[-1], repeat
        self.observation_spec = specs.from_gymnasium(env.observation_space)
        self.action_spec = specs.from_gymnasium(env.action_space)

    def reset(self, seed: int | None) -> tuple[PyTree, Any]:
        return returned(self.env.reset(seed=seed), "reset")

    @property
    def declares_reward_axes(self) -> bool:
        return _declares_reward_axes(self.env)

    def final_observation(self, info: Any) -> PyTree:
        if (final := final_in(info)) is None:
            if self._says_it_resets:
                found = "none, though its autoreset_mode says that it resets in the same step"
                raise ValueError(mistake("env", "the final observation", found, _GIVE_FINAL))
            return None
        *outer, _ = _gymnasium_layers(self.env)
        # Where a wrapper's limit ends an episode, the info may still hold an earlier one's end.
        limits = (x for x in outer if is_a(x, "gymnasium", "TimeLimit"))
        is_late = any(x._elapsed_steps >= x._max_episode_steps for x in limits)
        if is_late and info is self._last_info and _equal(final, self._last_final):
            return None
        self._last_info, self._last_final = info, snapshot(final)
        if wrappers := list(filter(_may_change_observations, outer)):
            due = "wrappers that change the info's final observation as they do the observation"
            found = f"{names_of(wrappers)} around an environment that resets by itself"
            fix = f"Leave out the automatic reset. For gymnax: {_UNWRAP}"
            raise ValueError(mistake("env", due, found, fix))
        return final

    @cached_property
    def _says_it_resets(self) -> bool:
        """Up to Gymnasium 1.3 a vector writes its mode into its lanes' class, so see who did."""
        if _mode_of(self.part) != "SAME_STEP":
            return False
        owner = next((x for x in type(self.part).__mro__ if "metadata" in vars(x)), object)
        with contextlib.suppress(OSError, TypeError):
            return any("autoreset_mode" in inspect.getsource(x) for x in (owner, type(self.part)))
        return owner.__module__ != "gymnasium.core"


class Vector:
    """A `HostEnv`. `keeps_info` says whether anything will read the infos."""

    agents: tuple[str, ...] = ()
    _tensor: Any = None  # A simulator that gives tensors like this one takes its actions so too.

    def __init__(self, env: Any, keeps_info: bool) -> None:
        if not simulators.is_vector(env):
            fix = "Make one with gymnasium.make_vec(name, num_envs), or use envs.make_collector."
            raise TypeError(mistake("vector_env", "a VectorEnv", type(env).__name__, fix))
        self._env, self._keeps_info = env, keeps_info
        declared = {name: simulators.declared(env, name) for name in simulators.DECLARED}
        if missing := [name for name, x in declared.items() if x is None]:
            fix = "Set it: a vector's single spaces are those of one lane."
            raise TypeError(mistake("vector_env", f"a {missing[0]}", "none", fix))
        _refuse_unfit(self._base)
        mode = _mode_of(env)
        if not is_a(env, "gymnasium", "VectorEnv"):
            mode = "DISABLED" if simulators.resets_by_ids(env) else mode or "SAME_STEP"
        if mode is None:
            fix = "Set env.unwrapped.autoreset_mode to a gymnasium.vector.AutoresetMode."
            raise ValueError(mistake("vector_env", "an auto-reset mode", None, fix))
        if mode == "SAME_STEP" and is_a(self._base, "gymnasium", "AsyncVectorEnv"):
            _refuse_refilled_finals(self._base.env_fns[0], keeps_info)
        self._mode, self.has_filler = mode, mode == "NEXT_STEP"
        self.parts = [self._base, *(_gymnasium_layers(x)[-1] for x in self.given[1:])]
        require_separate(self.parts)
        self.num_envs, *spaces = declared.values()
        self.observation_spec, self.action_spec = map(simulators.spec_of, spaces)
        self.observations = Layout(self.observation_spec, self.num_envs, "observation")
        self.actions = Layout(self.action_spec, self.num_envs, "action")
        self._reset_keys: set[str] = set()

    @property
    def _base(self) -> Any:
        return getattr(self._env, "unwrapped", self._env)

    @property
    def given(self) -> list[Any]:
        return [self._env, *getattr(self._base, "envs", ())]

    @property
    def declares_reward_axes(self) -> bool:
        return _declares_reward_axes(self._env)

    def reset(self, seed: int) -> tuple[Leaves, Infos]:
        env, errors = self._env, import_optional("gymnasium.error", "GymnasiumCollector")
        fix = "Its workers are out of step. Call close(terminate=True), and make a new one."
        pipes, workers = (getattr(self._base, x, ()) for x in ("parent_pipes", "processes"))
        if pipes and (None in pipes or not all(worker.is_alive() for worker in workers)):
            raise ValueError(mistake("vector_env", "running workers", "one that has stopped", fix))
        # EnvPool takes its seed when it is made, and warns of any other.
        options = {} if is_a(self._base, "envpool", "EnvPoolMixin") else {"seed": seed}
        try:
            with self._beneath:
                observation, info = returned(env.reset(**options), "reset")
        except errors.AlreadyPendingCallError as error:
            found = "one that was interrupted in mid-step"
            raise ValueError(mistake("vector_env", "an idle environment", found, fix)) from error
        if self.has_filler and not getattr(self._base, "shared_memory", True):
            self._use_up_pending_resets()
            with self._beneath:
                observation, info = env.reset(**options)
        leaves = self.observations.leaves(observation)
        if not is_a(env, "gymnasium", "VectorEnv"):
            self._tensor = simulators.tensor_in(observation)
        infos = partial(results.one_lane, info, lanes=self.num_envs)
        if self._keeps_info:
            self._reset_keys = {key for lane in range(self.num_envs) for key in infos(lane)}
        return leaves, infos

    def step(self, action: PyTree) -> tuple[Leaves, Leaves, Any, Any, Any, Infos]:
        if self._tensor is not None:
            action = simulators.as_tensors(action, self._tensor)
        if (beneath := self._beneath).overrides:
            with beneath:
                result = self._env.step(action)
        else:
            result = self._env.step(action)
        seen, reward, terminated, truncated, info = returned(result, "step")
        terminated, truncated = results.end_flags(terminated, truncated, self.num_envs)
        observation = successor = self.observations.leaves(seen)
        ended: Any = None if self.has_filler else terminated | truncated
        if info and self._mode != "SAME_STEP":
            self._refuse_other_resets(info)
        if self._mode == "SAME_STEP":
            beneath.compare(seen, info)
            if beneath.games:  # Where a game goes on, ALE leaves its final_obs unwritten.
                ended &= beneath.games.restarted
            if ended.any():
                successor = self._with_finals(observation, info, ended)
        elif self._mode == "DISABLED" and ended.any():
            kept = snapshot((successor, reward, terminated, truncated, info))
            successor, reward, terminated, truncated, info = kept
            observation = self._restarted(successor, ended)
        infos = partial(self._info, info, ended)
        return observation, successor, reward, terminated, truncated, infos

    def filler(self, expected: np.ndarray, *ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        beneath = self._beneath
        if beneath.games:
            return beneath.games.restarted, beneath.games.will_restart
        return expected, (ends[0] | ends[1] if beneath.ended is None else beneath.ended)

    @cached_property
    def _beneath(self) -> "_Beneath":
        return _Beneath(self._env, self._mode, self._keeps_info)

    def _refuse_other_resets(self, info: Any) -> None:
        """Refuses lanes that reset by themselves, in another way than the vector's mode says."""
        keys = info[0] if isinstance(info, list) else info
        for key in FINAL_KEYS:
            if key in keys:
                found = f"info[{key!r}], from a reset in the same step"
                fix = f"Correct its autoreset_mode. If the lanes reset by themselves: {_USE_LIST}"
                raise ValueError(mistake("vector_env", f"the mode {self._mode}", found, fix))

    def _with_finals(self, observation: Leaves, info: Any, ended: np.ndarray) -> Leaves:
        """A copy, with the final observations of the lanes that `ended`."""
        successor = [x.copy() for x in observation]
        for lane in np.flatnonzero(ended).tolist():
            own = results.one_lane(info, lane, self.num_envs)
            if (final := final_in(own)) is None:
                due = "the final observation at an end, as info['final_obs']"
                raise ValueError(mistake("vector_env", due, "none", _GIVE_FINAL))
            if final_in(own.get("final_info")) is not None:
                found = "a final observation from a lane that resets by itself"
                raise ValueError(mistake("vector_env", "one automatic reset", found, _USE_LIST))
            for leaf, x in zip(successor, self._finals.leaves(final), strict=True):
                leaf[lane] = x
        return successor

    @cached_property
    def _finals(self) -> Layout:
        return Layout(self.observation_spec, None, "the info's final observation")

    def _restarted(self, successor: Leaves, ended: np.ndarray) -> Leaves:
        """Resets the lanes that `ended`. The others' noise may be drawn anew, and is left out."""
        if by_ids := simulators.resets_by_ids(self._env):
            options = {"env_ids": simulators.as_tensors(np.flatnonzero(ended), self._tensor)}
        else:
            options = {"options": _ResetMask(ended.copy())}
        with self._beneath:
            fresh = self.observations.leaves(returned(self._env.reset(**options), "reset")[0])
        is_heeded = by_ids or self._beneath.has_read_mask
        if not (is_heeded or _equal([x[~ended] for x in fresh], [x[~ended] for x in successor])):
            due, found = "a reset that reads options['reset_mask']", "one that restarts every lane"
            raise ValueError(mistake("vector_env", due, found, f"Make it, or: {_USE_LIST}"))
        return where(ended, fresh, successor)

    def _info(self, info: Any, ended: Any, lane: int) -> dict[str, Any]:
        own = results.one_lane(info, lane, self.num_envs)
        if "final_info" not in own or ended is None or not ended[lane]:
            return own
        # The outer info is then the reset's, apart from what vector wrappers have added to it.
        wrapped = self._env is not self._base
        added = {k: x for k, x in own.items() if wrapped and k not in self._reset_keys}
        finals = {k: own[k] for k in own.keys() & {"final_obs", "final_info"}}
        return added | finals | own["final_info"]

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
        has_read_mask: Whether its last reset looked at the `reset_mask`.
    """

    ended: Any = None
    has_read_mask = True

    def __init__(self, env: Any, mode: str, keeps_info: bool) -> None:
        same_step = mode == "SAME_STEP"
        *wrappers, self._base = _gymnasium_layers(env)
        self.overrides: dict[str, Callable[..., Any]] = {}
        self.games = None
        if is_a(self._base, "ale_py", "AtariVectorEnv"):
            self.games = Games(self._base, same_step, keeps_info)
            self.overrides = {"reset": self.games.reset, "step": self.games.step}
        elif keeps_info and hasattr(self._base, "_add_info"):
            self.overrides["_add_info"] = partial(_add_whole_info, self._base._add_info)
        if same_step and is_a(self._base, "gymnasium", "SyncVectorEnv"):
            add = self.overrides.get("_add_info", self._base._add_info)
            self.overrides["_add_info"] = partial(_add_copied_final, add)
        if mode == "DISABLED" and not is_a(self._base, "gymnasium", *_STOCK):
            self.overrides["reset"] = partial(self._noting_mask, self._base.reset)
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
            found = final_in(results.one_lane(info, lane, self._base.num_envs))
            # A wrapper that passed it through a function gives a new object, even if equal.
            self._changes_finals |= not (_equal(found, copy) and _same_memory(found, final))
        if finals and self._changes_observations and not self._changes_finals:
            due = "wrappers that change info['final_obs'] as they do the observation"
            fix = "Wrap each single environment instead, or use the mode NextStep or Disabled."
            raise ValueError(mistake("vector_env", due, names_of(self._suspects), fix))

    def _noting_mask(self, reset: Callable[..., Any], **arguments: Any) -> Any:
        if not isinstance(mask := arguments.get("options"), _ResetMask):
            return reset(**arguments)
        result = reset(**arguments | {"options": (own := _ResetMask(mask["reset_mask"]))})
        self.has_read_mask = own.was_read
        return result

    def _noting_ends(self, step: Callable[[PyTree], Result], actions: PyTree) -> Result:
        result = returned(step(actions), "step")
        self.ended = np.logical_or(*results.end_flags(result[2], result[3], self._base.num_envs))
        return result

    def _watched(self, step: Callable[[PyTree], Result], actions: PyTree) -> Result:
        result, lanes = self._noting_ends(step, actions), self._base.num_envs
        if not self._changes_finals:
            ended = np.flatnonzero(self.ended).tolist()
            finals = {i: final_in(results.one_lane(result[-1], i, lanes)) for i in ended}
            copies = {i: (x, snapshot(x)) for i, x in finals.items() if x is not None}
            self._raw = snapshot(result[0]), copies
        return result


class _ResetMask(dict[str, Any]):
    """Options that every wrapper can pop the mask from. With a dict, only the innermost gets it."""

    def __init__(self, mask: np.ndarray) -> None:
        super().__init__(reset_mask=mask)
        self.was_read = False

    def __getitem__(self, key: str) -> Any:
        self.was_read |= key == "reset_mask"
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    pop = get

    def __reduce__(self) -> Any:
        return dict, ()  # What workers get, since they need not import this class.


def _mode_of(env: Any) -> str | None:
    """The name of the auto-reset mode that an environment declares."""
    vector = import_optional("gymnasium", "GymnasiumCollector").vector
    # The metadata is shared between instances, and may be another's. That of `VectorEnv` itself
    # is shared by every class that has none, and ALE writes its own mode there.
    metadata = getattr(env, "metadata", {})
    declared = {} if metadata is vector.VectorEnv.metadata else metadata
    mode = getattr(getattr(env, "unwrapped", env), "autoreset_mode", None)
    mode = mode or declared.get("autoreset_mode")
    return mode and vector.AutoresetMode(mode).name


def _refuse_refilled_finals(make: Callable[[], Any], keeps_info: bool) -> None:
    """A same-step worker sends its last results only after the reset. So try that on a new lane."""
    with contextlib.closing(make()) as env:
        env.reset(seed=0)
        for _ in range(8):
            observation, _, *ends, info = returned(env.step(env.action_space.sample()), "step")
            if any(ends):
                break
        before = snapshot(last := (observation, info if keeps_info else None))
        env.reset(seed=1)
        if not _equal(last, before):
            due, found = "final observations and infos that outlast a reset", "ones that it refills"
            fix = f"Return copies from step, use the mode NextStep, or: {_USE_LIST}"
            raise ValueError(mistake("vector_env", due, found, fix))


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


def _equal(a: PyTree, b: PyTree) -> bool:
    a, b = jax.tree.leaves(a), jax.tree.leaves(b)
    pairs = zip(map(as_numpy, a), map(as_numpy, b), strict=False)
    return len(a) == len(b) and all(np.array_equal(x, y, x.dtype.kind == "f") for x, y in pairs)


def _same_memory(a: PyTree, b: PyTree) -> bool:
    pairs = zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True)
    return all(x is y or np.may_share_memory(as_numpy(x), as_numpy(y)) for x, y in pairs)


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
