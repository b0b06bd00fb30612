"""The loop over an environment that runs on the host, with the policy alone compiled."""

import dataclasses
import weakref
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents import specs
from jaxagents._core.arrays import as_arrays
from jaxagents._core.errors import mistake, require_concrete, static_int
from jaxagents._core.keys import as_key
from jaxagents._core.pytrees import pytree
from jaxagents._core.types import PyTree, Tree
from jaxagents.compiling.programs import Programs
from jaxagents.envs import evaluation
from jaxagents.envs.evaluation import Evaluation
from jaxagents.envs.host_actor import Actor, compile_policy
from jaxagents.envs.host_env import HostEnv
from jaxagents.envs.host_rollout import Rollout, fields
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
class HostState:
    """Single-use, since the environment's own state is hidden in it and moves on."""

    timestep: TimeStep
    key: jax.Array
    _count: int  # Steps taken, which picks each step's key.
    _stamp: int  # Equal to the collector's while this is its latest state.


class HostCollector:
    """Has the members of `Collector`, for an environment that runs on the host. Host only.

    `info_fn` sees one lane's info. It is first tried on a reset's, to learn its shapes; if that
    lacks a key, `init` takes one step and resets again.
    """

    num_envs: int
    observation_spec: PyTree
    action_spec: PyTree
    agents: tuple[str, ...]

    def __init__(self, env: HostEnv, info_fn: Callable[[Any], PyTree] | None) -> None:
        self._env, self._info_fn, self._stamp = env, info_fn, 0
        self._observation: PyTree = None  # The latest, to recognise another collector's state.
        self.num_envs, self.agents = env.num_envs, env.agents
        self.observation_spec, self.action_spec = env.observation_spec, env.action_spec

    def init(self, key: jax.Array, env_params: None = None) -> HostState:
        """Resets every lane, with a seed drawn from `key`."""
        require_concrete(key, type(self).__name__, _TRACEABLE)
        if env_params is not None:
            fix = "Pass the settings of an environment on the host when you make it."
            raise ValueError(mistake("env_params", None, type(env_params).__name__, fix))
        key, seed_key = jax.random.split(as_key(key, "key"))
        seed = int(jax.random.randint(seed_key, (), 0, 2**30, jnp.int32))
        for user in {self, *(_USERS.get(id(part), self) for part in self._env.parts)}:
            user._stamp += 1
        _USERS.update({id(part): self for part in self._env.parts})
        action = specs.zero_spec_nest(self.action_spec, (self.num_envs,))
        observation, infos = self._env.reset(seed)
        try:
            info = self._info_fn(infos(0)) if self._info_fn else None
        except KeyError:
            assert self._info_fn is not None  # For mypy.
            legal = self._env.actions.native(jax.tree.leaves(specs.clip(self.action_spec, action)))
            info = self._info_fn(self._env.step(legal)[-1](0))
            observation, _ = self._env.reset(seed)
        info = jax.tree.map(lambda x: np.stack([x] * self.num_envs), as_arrays(info, "info"))
        observation = self._env.observations.nest(map(np.array, observation))
        agents = (len(self.agents),) if len(self.agents) > 1 else ()
        reward = jnp.zeros((self.num_envs, *agents), float)
        timestep = first_timestep(observation, action, reward, info)
        return self._state(jax.device_get(timestep), key, 0)

    def collect(
        self, state: HostState, policy: Policy, policy_state: Tree, num_steps: int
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
        env_params: None = None,
    ) -> Evaluation:
        """As `Collector.evaluate`. It resets the environment, so give it a collector of its own."""
        max_steps, episodes = evaluation.checked_limits(max_steps, episodes_per_lane)
        state = self.init(key, env_params)
        actor = self._actor(state, policy, policy_state)
        so_far = evaluation.no_episodes(state.timestep, episodes)
        while evaluation.playing(so_far, max_steps).any():
            state, rollout = self._run(state, actor, 1)
            row = jax.tree.map(lambda x: x[0], fields(*rollout))
            so_far = evaluation.with_step(so_far, row, max_steps)
        evaluation.warn_if_cut(so_far.result(), max_steps)
        return _to_device(so_far.result())

    def steps_spec(self, state: HostState, policy: Policy, policy_state: PyTree) -> Steps:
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

    def _actor(self, state: HostState, policy: Policy, policy_state: PyTree) -> Actor:
        require_concrete((state.key, policy_state), type(self).__name__, _TRACEABLE)
        if state._stamp != self._stamp or not self._stands_at(state.timestep.observation):
            raise ValueError(mistake("state", "this collector's latest", "another", _STALE))
        return Actor(self._programs.of(policy, None), policy_state, state.key)

    def _run(self, state: HostState, actor: Actor, num_steps: int) -> tuple[HostState, Any]:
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

    def _state(self, timestep: TimeStep, key: jax.Array, count: int) -> HostState:
        self._observation = timestep.observation
        return HostState(timestep, key, count, self._stamp)

    def _stands_at(self, observation: PyTree) -> bool:
        if observation is self._observation or self._observation is None:
            return True
        pairs = zip(*map(jax.tree.leaves, (observation, self._observation)), strict=False)
        return all(np.array_equal(a, b, equal_nan=True) for a, b in pairs)


def _arguments(now: TimeStep) -> tuple[Any, ...]:
    """What `next_timestep` makes `now` from."""
    before = (now.previous_action, now.previous_reward, now.info)
    return now.observation, now.is_first, now.valid, *before
