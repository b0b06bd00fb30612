"""Collecting from any JAX environment, in one compiled scan."""

import dataclasses
from collections.abc import Callable
from types import CellType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxagents import specs
from jaxagents._core.arrays import as_arrays
from jaxagents._core.checks import check_like, check_shape
from jaxagents._core.errors import mistake, static_int
from jaxagents._core.flags import as_flags, not_flags, spoil
from jaxagents._core.keys import as_key
from jaxagents._core.loops import scan
from jaxagents._core.masking import where
from jaxagents._core.pytrees import pytree
from jaxagents._core.types import PyTree, Tree
from jaxagents.envs.policy import Policy, TimeStep, act, check_policy, first_timestep, next_timestep
from jaxagents.history.steps import Steps, from_fields


@pytree
@dataclasses.dataclass(frozen=True)
class CollectorState:
    """Where every lane stands. `state.replace(env_params=...)` compiles nothing anew."""

    env_state: PyTree
    env_params: PyTree
    timestep: TimeStep
    key: jax.Array
    _count: jax.Array
    _elapsed: jax.Array

    replace = dataclasses.replace


class Outcome(NamedTuple):
    """One lane's step, followed by a reset if its episode ended."""

    env_state: PyTree
    observation: PyTree
    next_observation: PyTree
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    info: PyTree


class Collector:
    """Runs `num_envs` lanes of a JAX environment, and resets each when its episode ends.

    Args:
        reset: `reset(key, params) -> (env_state, observation)`, for one lane.
        step: `step(key, env_state, action, params) -> (env_state, observation, reward, terminated,
            truncated, info)`, for one lane. It never resets.
        num_envs: How many lanes.
        action_spec: One lane's action.
        max_episode_steps: Truncates an episode at this many steps.
        info_fn: Picks what to keep of one lane's `info`; by default nothing.
    """

    num_envs: int
    action_spec: PyTree

    def __init__(
        self,
        reset: Callable[[jax.Array, Any], tuple[Any, Any]],
        step: Callable[[jax.Array, Any, Any, Any], tuple[Any, Any, Any, Any, Any, Any]],
        num_envs: int,
        *,
        action_spec: PyTree,
        max_episode_steps: int | None = None,
        info_fn: Callable[[Any], PyTree] | None = None,
    ) -> None:
        self._reset, self._step, self._info_fn = reset, step, info_fn
        # Learned at the first `init`. In a cell, where `function_in_tf1` sees no change of state.
        self._known_spec = CellType(None)
        self._collect = jax.jit(self._scan, static_argnums=(1, 3))
        self._limit = max_episode_steps
        if max_episode_steps is not None:
            self._limit = static_int(max_episode_steps, "max_episode_steps", 1)
        self.num_envs = static_int(num_envs, "num_envs", 1)
        self.action_spec = specs.from_spec(action_spec)

    @property
    def observation_spec(self) -> PyTree:
        """One lane's observation. If `reset` needs parameters, call `init` first."""
        if self._known_spec.cell_contents is None:
            try:
                jax.eval_shape(lambda: self.init(jax.random.key(0)))
            except (AttributeError, TypeError) as error:
                fix = "If the environment needs parameters, call init(key, env_params) first."
                raise TypeError(mistake("observation_spec", "shapes", repr(error), fix)) from error
        return self._known_spec.cell_contents

    def init(self, key: jax.Array, env_params: PyTree = None) -> CollectorState:
        """Starts an episode in every lane."""
        key, reset_key = jax.random.split(as_key(key, "key"))
        keys = jax.random.split(reset_key, self.num_envs)
        elapsed = jnp.zeros(self.num_envs, jnp.int32)
        env_state, observation = jax.vmap(self._reset, (0, None))(keys, env_params)
        action = specs.zero_spec_nest(self.action_spec, (self.num_envs,))
        pairs = jnp.stack([keys, keys], 1)
        later = jax.eval_shape(self._advance_all, pairs, env_state, action, elapsed, env_params)
        # A reset often starts a float at the int 0. The scan's carry needs the types of a step.
        env_state, observation = jax.tree.map(
            _cast, (env_state, observation), (later.env_state, later.observation)
        )
        if self._known_spec.cell_contents is None:
            self._known_spec.cell_contents = jax.tree.map(
                lambda x: specs.TensorSpec(x.shape[1:], x.dtype), observation
            )
        timestep = first_timestep(observation, self.action_spec, later.info, self.num_envs)
        return CollectorState(env_state, env_params, timestep, key, jnp.uint32(0), elapsed)

    def collect(
        self, state: CollectorState, policy: Policy, policy_state: Tree, num_steps: int
    ) -> tuple[CollectorState, Tree, Steps]:
        """Takes `num_steps` in every lane: `(state, policy_state, steps)`, `[num_steps, num_envs]`.

        `policy(policy_state, timestep, key) -> (policy_state, action, extras)` sees all lanes.
        This is jitted, once for each `policy`: what that closes over is read once, so whatever
        changes belongs in `policy_state`.
        """
        check_policy(policy)
        check_shape(state._elapsed, "state", (self.num_envs,), "this collector's lanes")
        return self._collect(state, policy, policy_state, static_int(num_steps, "num_steps", 1))

    def _scan(
        self, state: CollectorState, policy: Policy, policy_state: PyTree, num_steps: int
    ) -> tuple[CollectorState, PyTree, Steps]:
        def step(carry: Any, keys: Any) -> tuple[Any, Steps]:
            env_state, timestep, elapsed, policy_state = carry
            policy_key, lane_keys = keys
            policy_state, action, extras = act(
                policy, policy_state, timestep, policy_key, self.action_spec
            )
            out = self._advance_all(lane_keys, env_state, action, elapsed, state.env_params)
            row = out._asdict() | {"observation": timestep.observation, "action": action}
            env_state, done = row.pop("env_state"), out.terminated | out.truncated
            following = next_timestep(out.observation, done, timestep.valid, row)
            carry = (env_state, following, jnp.where(done, 0, elapsed + 1), policy_state)
            return carry, from_fields(row | {"is_first": timestep.is_first, "extras": extras})

        def keys_of(count: jax.Array) -> tuple[jax.Array, jax.Array]:
            policy_key, env_key = jax.random.split(jax.random.fold_in(state.key, count))
            return policy_key, jax.random.split(env_key, (self.num_envs, 2))

        # Keys are made in one pass, and by step number, so that it doesn't matter where calls end.
        keys = jax.vmap(keys_of)(state._count + jnp.arange(num_steps, dtype=jnp.uint32))
        carry = (state.env_state, state.timestep, state._elapsed, policy_state)
        (env_state, timestep, elapsed, policy_state), steps = scan(step, carry, keys)
        count = state._count + num_steps
        state = CollectorState(env_state, state.env_params, timestep, state.key, count, elapsed)
        return state, policy_state, steps

    def _advance_all(
        self, keys: jax.Array, env_state: PyTree, action: PyTree, elapsed: jax.Array, params: PyTree
    ) -> Outcome:
        def one(*lane: Any) -> Outcome:
            out = self._advance(*lane)
            check_shape(out.reward, "the environment's reward", (), "any one number")
            info = None if self._info_fn is None else as_arrays(self._info_fn(out.info), "info")
            out = out._replace(reward=jnp.asarray(out.reward, float), info=info)
            return jax.tree.map(lambda x: _cast(x, jnp.asarray(x)), out)

        return jax.vmap(one, (0, 0, 0, 0, None))(keys, env_state, action, elapsed, params)

    def _advance(
        self, keys: jax.Array, env_state: PyTree, action: PyTree, elapsed: jax.Array, params: PyTree
    ) -> Outcome:
        result = self._step(keys[0], env_state, action, params)
        if len(result) != 6:
            expected = "(env_state, observation, reward, terminated, truncated, info)"
            raise TypeError(mistake("step", expected, f"{len(result)} values"))
        env_state, observation, reward, terminated, truncated, info = result
        reward = spoil(not_flags(terminated, truncated), jnp.asarray(reward, float))
        terminated, truncated = _flag(terminated, "terminated"), _flag(truncated, "truncated")
        if self._limit is not None:
            truncated |= elapsed + 1 >= self._limit
        stepped = {"env_state": env_state, "observation": observation}
        fresh = dict(zip(stepped, self._reset(keys[1], params), strict=True))
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(jnp.shape(x), bool), (stepped, fresh))
        check_like(shapes[0], "step", shapes[1], "reset")
        with jax.numpy_dtype_promotion("standard"):  # A reset may start a float at the int 0.
            now = where(terminated | truncated, fresh, stepped)
        observation = jax.tree.map(_cast, observation, now["observation"])
        return Outcome(
            now["env_state"], now["observation"], observation, reward, terminated, truncated, info
        )


def _flag(value: Any, name: str) -> jax.Array:
    check_shape(value, f"the environment's {name}", (), "any one flag")
    return jnp.asarray(as_flags(value, name))


def _cast(x: Any, like: Any) -> jax.Array:
    """`x` with the dtype of `like`, strongly typed: a weak type in a state traces twice."""
    return x if jnp.issubdtype(like.dtype, jax.dtypes.prng_key) else jnp.asarray(x, like.dtype)
