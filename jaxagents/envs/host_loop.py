"""The loop over an environment that runs on the host, with the policy alone compiled."""

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents import specs
from jaxagents._core.arrays import as_arrays
from jaxagents._core.checks import check_like
from jaxagents._core.errors import mistake, require_concrete, static_int
from jaxagents._core.keys import as_key
from jaxagents._core.masking import mask
from jaxagents._core.pytrees import pytree
from jaxagents._core.types import PyTree, Tree
from jaxagents.compiling.programs import Programs
from jaxagents.envs import evaluation
from jaxagents.envs.base import BaseCollector, CollectorState
from jaxagents.envs.evaluation import Evaluation
from jaxagents.envs.host_actor import Actor, compile_policy
from jaxagents.envs.host_env import EnvList, HostEnv, snapshot
from jaxagents.envs.host_rollout import Rollout, fields, kept_of, reward_shape
from jaxagents.envs.policy import Policy, TimeStep, first_timestep, policy_programs
from jaxagents.history.fields import FLAGS, Fields
from jaxagents.history.steps import Steps, from_fields

_TRACEABLE = "Jit the update alone, or use a JAX environment with ja.envs.Collector."
_STALE = (
    "The environment has moved on, and its own state is in no checkpoint. Pass the state that "
    "this collector last returned, or call init, as after restoring one. To evaluate, use a "
    "collector and an environment of its own."
)
# The collector that last reset each environment, by the environment's identity.
_USERS: "weakref.WeakValueDictionary[int, HostCollector]" = weakref.WeakValueDictionary()
# For small arrays, this is several times as quick as `jax.device_put`.
_to_device = jax.jit(lambda tree: tree)
_to_steps = jax.jit(lambda *arrays: Steps._unchecked(fields(*arrays)))


@pytree
@dataclasses.dataclass(frozen=True)
class HostState(CollectorState):
    """Single-use, since the environment's own state is hidden in it and moves on."""

    env_state: None = dataclasses.field(default=None, init=False)
    env_params: None = dataclasses.field(default=None, init=False)
    _elapsed: None = dataclasses.field(default=None, init=False, repr=False)
    _stamp: int  # Equal to the collector's while this is its latest state.

    _child_names: ClassVar[Any] = ["timestep", "key", "_count", "_stamp"]

    def replace(self, /, **changes: Any) -> Self:
        for name in ("env_state", "env_params"):
            _require_none(changes.pop(name, None), name)
        return dataclasses.replace(self, **changes)

    def _flatten(self) -> tuple[list[Any], None]:
        return [self.timestep, self.key, self._count, self._stamp], None

    @classmethod
    def _unflatten(cls, _: None, children: Sequence[Any]) -> Self:
        return cls(*children)


class HostCollector(BaseCollector):
    """Collects from an environment that runs on the host. Host only.

    `info_fn` sees one lane's info. It is first tried on a reset's, to learn its shapes. If that
    lacks a key, or the environment declares a reward with axes, `init` takes one step and resets
    again.
    """

    def __init__(self, env: HostEnv, info_fn: Callable[[Any], PyTree] | None) -> None:
        self._env, self._info_fn, self._stamp = env, info_fn, 0
        self._observation: PyTree = None  # The latest, to recognise another collector's state.
        self.num_envs, self.agents, self.action_spec = env.num_envs, env.agents, env.action_spec

    @property
    def observation_spec(self) -> PyTree:
        """One lane's observation."""
        return self._env.observation_spec

    def init(self, key: jax.Array, env_params: PyTree = None) -> HostState:
        """Resets every lane, with a seed drawn from `key`."""
        require_concrete(key, type(self).__name__, _TRACEABLE)
        _require_none(env_params, "env_params")
        key, seed_key = jax.random.split(as_key(key, "key"))
        seed = int(jax.random.randint(seed_key, (), 0, 2**30, jnp.int32))
        for user in {self, *(_USERS.get(id(part), self) for part in self._env.parts)}:
            user._stamp += 1
        _USERS.update({id(part): self for part in self._env.parts})
        action = specs.zero_spec_nest(self.action_spec, (self.num_envs,))
        observation, infos = self._env.reset(seed)
        shape = (self.num_envs, *[len(self.agents)] * (len(self.agents) > 1))
        info, needs_step = None, self._env.declares_reward_axes
        try:
            info = snapshot(self._info_fn(infos(0))) if self._info_fn else None
        except KeyError:
            needs_step = True
        if needs_step:  # Only a step tells the reward's shape, which a wrapper may have changed.
            legal = self._env.actions.native(jax.tree.leaves(specs.clip(self.action_spec, action)))
            _, _, rewards, _, _, infos = self._env.step(legal)
            shape = (self.num_envs, *reward_shape(rewards)[1:])
            info = snapshot(kept_of(self._info_fn, infos(0))) if self._info_fn else None
            observation, _ = self._env.reset(seed)
        info = jax.tree.map(lambda x: np.stack([x] * self.num_envs), as_arrays(info, "info"))
        observation = self._env.observations.nest(map(np.array, observation))
        reward = jnp.zeros(shape, float)
        timestep = first_timestep(observation, action, reward, info)
        return self._state(jax.device_get(timestep), key, 0)

    def collect(
        self, state: CollectorState, policy: Policy, policy_state: Tree, num_steps: int
    ) -> tuple[HostState, Tree, Steps]:
        """As `Collector.collect`."""
        actor = self._actor(state, policy, policy_state)
        state, rollout = self._run(state, actor, static_int(num_steps, "num_steps", 1))
        return state, actor.state.hand_back(), _to_steps(*rollout)

    def evaluate(
        self,
        key: jax.Array,
        policy: Policy,
        policy_state: PyTree,
        *,
        max_steps: int,
        episodes_per_lane: int = 1,
        num_envs: int | None = None,
        env_params: PyTree = None,
    ) -> Evaluation:
        """As `Collector.evaluate`. It resets the environment, so give it a collector of its own."""
        check_lanes(num_envs, self.num_envs)
        max_steps, episodes = evaluation.checked_limits(max_steps, episodes_per_lane)
        state = self.init(key, env_params)
        actor = self._actor(state, policy, policy_state)
        so_far = evaluation.no_episodes(state.timestep, episodes)
        while evaluation.playing(so_far, max_steps).any():
            state, row = self._one_row(state, actor)
            so_far = evaluation.with_step(so_far, row, max_steps)
        evaluation.warn_if_cut(so_far.result(), max_steps)
        return _to_device(so_far.result())

    def record(
        self,
        key: jax.Array,
        policy: Policy,
        policy_state: PyTree,
        view: Callable[[Any], PyTree],
        *,
        max_steps: int,
        env_params: PyTree = None,
    ) -> Steps:
        """As `Collector.record`, with `view(env)` for one environment of a list. It resets them."""
        if not isinstance(env := self._env, EnvList):
            fix = "A vector hides its lanes. Make a collector from a list: [make(), make()]."
            raise ValueError(mistake("record", "single environments", "a vector", fix))
        max_steps = static_int(max_steps, "max_steps", 1)
        state = self.init(key, env_params)
        actor = self._actor(state, policy, policy_state)
        playing, rows = np.ones(self.num_envs, bool), list[Fields]()
        views: list[list[PyTree]] = [[] for _ in playing]

        def look() -> None:
            for lane in np.flatnonzero(playing):
                views[lane].append(_viewed(view, env.given[lane]))

        look()
        env.watch = look
        try:
            # Lanes that have ended play on unseen, so the policy meets what it does in `evaluate`.
            while playing.any() and len(rows) < max_steps:
                state, row = self._one_row(state, actor)
                del row["observation"], row["next_observation"]
                rows.append(mask(playing, row))
                playing &= ~(row["terminated"] | row["truncated"])
        finally:
            del env.watch
        columns = jax.tree.map(lambda *x: _padded(x, max_steps), *rows)
        columns["observation"] = _film([own[:-1] for own in views], max_steps)
        columns["next_observation"] = _film([own[1:] for own in views], max_steps)
        return Steps._unchecked(jax.device_put(columns))

    def steps_spec(self, state: CollectorState, policy: Policy, policy_state: PyTree) -> Steps:
        """As `Collector.steps_spec`. It takes no step."""

        def row(now: TimeStep, policy_state: PyTree) -> Steps:
            compiled = self._programs.of(policy, now)
            action, extras = Actor(compiled, policy_state, state.key)(0, _arguments(now))
            own: Fields = dict.fromkeys(FLAGS, now.valid)
            own |= dict.fromkeys(("observation", "next_observation"), now.observation)
            own |= dict(action=action, reward=now.previous_reward, extras=extras, info=now.info)
            return from_fields(jax.tree.map(lambda x: x[None], own))

        return jax.eval_shape(row, state.timestep, policy_state)

    @cached_property
    def _programs(self) -> Programs[Any]:
        return policy_programs(partial(compile_policy, self.action_spec))

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name != "_programs"}

    def _actor(self, state: CollectorState, policy: Policy, policy_state: PyTree) -> Actor:
        require_concrete((state.key, policy_state), type(self).__name__, _TRACEABLE)
        stamp = state._stamp if isinstance(state, HostState) else None
        if stamp != self._stamp or not self._stands_at(state.timestep.observation):
            raise ValueError(mistake("state", "this collector's latest", "another", _STALE))
        return Actor(self._programs.of(policy, None), policy_state, state.key)

    def _run(self, state: CollectorState, actor: Actor, num_steps: int) -> tuple[HostState, Any]:
        now = state.timestep
        chosen = actor(state._count, _arguments(now))
        rollout = Rollout(self._env, self._info_fn, now, num_steps)  # Made while the policy runs.
        for row in range(num_steps):
            if row:
                chosen = actor(state._count + row, rollout.timestep)
            self._stamp += 1  # Only now, so that a policy's error leaves the state good.
            rollout.step(*chosen)
        timestep, arrays = rollout.finish()
        return self._state(timestep, state.key, state._count + num_steps), arrays

    def _one_row(self, state: HostState, actor: Actor) -> tuple[HostState, Fields]:
        state, rollout = self._run(state, actor, 1)
        return state, jax.tree.map(lambda x: x[0], fields(*rollout))

    def _state(self, timestep: TimeStep, key: jax.Array, count: int) -> HostState:
        self._observation = timestep.observation
        return HostState(timestep, key, count, self._stamp)

    def _stands_at(self, observation: PyTree) -> bool:
        if observation is self._observation or self._observation is None:
            return True
        pairs = zip(*map(jax.tree.leaves, (observation, self._observation)), strict=False)
        return all(np.array_equal(a, b, equal_nan=True) for a, b in pairs)


def check_lanes(num_envs: int | None, lanes: int) -> None:
    if num_envs not in (None, lanes):
        fix = "On the host each lane is an environment of its own: pass a list or a vector of them."
        raise ValueError(mistake("num_envs", f"None or {lanes}", num_envs, fix))


def _require_none(value: PyTree, name: str) -> None:
    if value is not None:
        fix = "An environment on the host holds its own state, and takes its settings when made."
        raise ValueError(mistake(name, None, type(value).__name__, fix))


def _viewed(view: Callable[[Any], PyTree], env: Any) -> PyTree:
    if (seen := view(env)) is None:
        fix = "To get pictures from render(), make the environment with render_mode='rgb_array'."
        raise TypeError(mistake("view(env)", "arrays", None, fix))
    return jax.tree.map(np.array, as_arrays(seen, "view(env)"))  # It may draw into one buffer.


def _padded(rows: Sequence[Any], length: int) -> np.ndarray:
    stacked = np.stack(rows)
    return np.pad(stacked, [(0, length - len(rows))] + [(0, 0)] * (stacked.ndim - 1))


def _film(views: list[list[PyTree]], length: int) -> PyTree:
    """Each lane's views as `[length, lanes]` arrays, which are zero after its last."""
    every = [seen for own in views for seen in own]
    # Dtypes may differ: a reset may start a float at the int 0.
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, bool), every)
    for shape in shapes:
        check_like(shape, "view(env)", shapes[0], "its first result")

    def film(*leaves: np.ndarray) -> np.ndarray:
        dtype = jax.dtypes.canonicalize_dtype(np.result_type(*{x.dtype for x in leaves}))
        frames, rest = np.zeros((length, len(views), *leaves[0].shape), dtype), iter(leaves)
        for lane, own in enumerate(views):
            for row in range(len(own)):
                frames[row, lane] = next(rest)
        return frames

    return jax.tree.map(film, *every)


def _arguments(now: TimeStep) -> tuple[Any, ...]:
    """What `next_timestep` makes `now` from."""
    before = (now.previous_action, now.previous_reward, now.info)
    return now.observation, now.is_first, now.valid, *before
