"""Collecting from a Gymnasium vector environment, on the host, in any auto-reset mode."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents import specs
from jaxagents._core.arrays import as_array, as_arrays
from jaxagents._core.checks import check_like
from jaxagents._core.errors import mistake, require_concrete, static_int
from jaxagents._core.keys import as_key
from jaxagents._core.masking import mask, where
from jaxagents._core.optional import import_optional
from jaxagents._core.pytrees import pytree
from jaxagents._core.types import PyTree, Tree
from jaxagents.envs.policy import Policy, TimeStep, act, check_policy, first_timestep, next_timestep
from jaxagents.history.steps import Steps, from_fields

_TRACEABLE = "Jit the update alone, or use a JAX environment with ja.envs.Collector."


@pytree
@dataclasses.dataclass(frozen=True)
class GymnasiumState:
    """Single-use, since the environment's own state is hidden in it and moves on."""

    timestep: TimeStep
    key: jax.Array
    _count: int
    _stamp: int


class GymnasiumCollector:
    """Collects from a Gymnasium vector environment, as `Collector` does. Host only.

    In next-step mode, the filler row after each episode has `valid=False`. `info_fn` sees one
    lane's info. It is first tried on a reset's, to learn its shapes; if that lacks a key, `init`
    takes one random step and resets again.
    """

    num_envs: int
    observation_spec: PyTree
    action_spec: PyTree

    def __init__(self, vector_env: Any, *, info_fn: Callable[[Any], PyTree] | None = None) -> None:
        vector = import_optional("gymnasium", "GymnasiumCollector").vector
        if not isinstance(vector_env, vector.VectorEnv):
            fix = "Make one with gymnasium.make_vec(name, num_envs)."
            raise TypeError(mistake("vector_env", "a VectorEnv", type(vector_env).__name__, fix))
        # The metadata is shared between instances, and may be another's.
        mode = getattr(vector_env.unwrapped, "autoreset_mode", None)
        mode = mode or vector_env.metadata.get("autoreset_mode")
        if mode is None:
            fix = "Set metadata['autoreset_mode'] to a gymnasium.vector.AutoresetMode."
            raise ValueError(mistake("vector_env", "an auto-reset mode", None, fix))
        self._mode = vector.AutoresetMode(mode).name
        self._env, self._info_fn, self._stamp = vector_env, info_fn, 0
        self.num_envs = vector_env.num_envs
        self.observation_spec = specs.from_gymnasium(vector_env.single_observation_space)
        self.action_spec = specs.from_gymnasium(vector_env.single_action_space)

    def init(self, key: jax.Array, env_params: None = None) -> GymnasiumState:
        """Resets every lane, with a seed drawn from `key`."""
        require_concrete(key, "GymnasiumCollector", _TRACEABLE)
        if env_params is not None:
            fix = "Pass a Gymnasium environment's settings to make_vec."
            raise ValueError(mistake("env_params", None, type(env_params).__name__, fix))
        key, seed_key = jax.random.split(as_key(key, "key"))
        seed = int(jax.random.randint(seed_key, (), 0, 2**30, jnp.int32))
        self._stamp += 1
        observation, info = self._env.reset(seed=seed)
        try:
            kept = self._keep(info, 0)
        except KeyError:
            kept = self._keep(self._env.step(self._env.action_space.sample())[-1], 0)
            observation, _ = self._env.reset(seed=seed)
        kept = _stack([kept] * self.num_envs)
        timestep = first_timestep(
            self._observed(observation), self.action_spec, kept, self.num_envs
        )
        return GymnasiumState(jax.device_get(timestep), key, 0, self._stamp)

    def collect(
        self, state: GymnasiumState, policy: Policy, policy_state: Tree, num_steps: int
    ) -> tuple[GymnasiumState, Tree, Steps]:
        """As `Collector.collect`, with the policy alone jitted."""
        require_concrete((state, policy_state), "GymnasiumCollector", _TRACEABLE)
        check_policy(policy)
        if state._stamp != self._stamp:
            fix = "The environment has moved on. Pass the state last returned, or call init."
            raise ValueError(mistake("state", "the latest one", "an older one", fix))
        timestep, rows = state.timestep, []
        for count in range(state._count, state._count + static_int(num_steps, "num_steps", 1)):
            stream = (state.key, np.uint32(count % 2**32))
            policy_state, *chosen = _act(policy, policy_state, timestep, *stream, self.action_spec)
            timestep, row = self._step(timestep, *jax.tree.map(np.asarray, chosen))
            rows.append(row)
        state = GymnasiumState(timestep, state.key, state._count + len(rows), self._stamp)
        return state, policy_state, from_fields(_stack(rows))

    def _step(self, timestep: TimeStep, action: PyTree, extras: PyTree) -> tuple[TimeStep, Any]:
        self._stamp += 1
        native = specs.map_specs(lambda spec, x: x.astype(spec.dtype), self.action_spec, action)
        observation, reward, terminated, truncated, info = self._env.step(native)
        valid, done = timestep.valid, np.logical_or(terminated, truncated)
        observation = successor = self._observed(observation)
        outcome = dict(
            reward=np.asarray(reward, timestep.previous_reward.dtype),
            terminated=np.asarray(terminated, bool),
            truncated=np.asarray(truncated, bool),
            info=self._keep_all(info, timestep),
        )
        outcome = mask(valid, outcome)  # Also a copy, as the reset below may reuse the buffers.
        is_first, is_valid = done, valid
        if self._mode == "NEXT_STEP":
            is_first, is_valid = ~valid, ~(done & valid)
        elif self._mode == "SAME_STEP" and done.any():
            finals = info["final_obs"]
            finals = _stack([finals[i if end else done.argmax()] for i, end in enumerate(done)])
            successor = where(done, self._observed(finals), observation)
        elif done.any():
            fresh, _ = self._env.reset(options={"reset_mask": done.copy()})
            observation = where(done, self._observed(fresh), observation)
        row = outcome | dict(observation=timestep.observation, action=action, extras=extras)
        row |= dict(
            next_observation=mask(valid, successor), valid=valid, is_first=timestep.is_first
        )
        return next_timestep(observation, is_first, is_valid, row), row

    def _observed(self, observation: PyTree) -> PyTree:
        def leaf(spec: Any, x: Any) -> Any:
            return as_array(np.array(x, spec.dtype), "observation")

        return specs.map_specs(leaf, self.observation_spec, observation)

    def _keep(self, info: dict[str, Any], lane: int) -> PyTree:
        if self._info_fn is None:
            return None
        own = _one_lane(info, lane)
        # In same-step mode, an ending step's info is nested in that of the reset.
        return as_arrays(self._info_fn(own | own.get("final_info", {})), "info")

    def _keep_all(self, info: dict[str, Any], timestep: TimeStep) -> PyTree:
        if self._info_fn is None:
            return None
        blank = jax.tree.map(lambda x: np.zeros_like(x[0]), timestep.info)
        lanes = [self._keep(info, i) if valid else blank for i, valid in enumerate(timestep.valid)]
        for kept in lanes:
            check_like(kept, "info_fn(info)", blank, "its result on a reset's info")
        return _stack(lanes)


@partial(jax.jit, static_argnums=0)
def _act(
    policy: Policy, state: PyTree, timestep: TimeStep, key: jax.Array, count: Any, spec: PyTree
) -> tuple[PyTree, PyTree, PyTree]:
    return act(policy, state, timestep, jax.random.fold_in(key, count), spec)


def _stack(trees: list[PyTree]) -> PyTree:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def _one_lane(info: dict[str, Any], lane: int) -> dict[str, Any]:
    """Undoes Gymnasium's batching of infos, where `_name` marks the lanes that have `name`."""
    return {
        name: _one_lane(value, lane) if isinstance(value, dict) else value[lane]
        for name, value in info.items()
        if not (name.startswith("_") and name[1:] in info)
        and (f"_{name}" not in info or info[f"_{name}"][lane])
    }
