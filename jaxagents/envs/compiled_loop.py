"""The loop over a JAX environment: start, take steps, or play episodes to their ends."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxagents import specs
from jaxagents._core.loops import scan, vary_alike
from jaxagents._core.types import PyTree
from jaxagents.compiling.programs import Source
from jaxagents.envs import evaluation
from jaxagents.envs.base import CollectorState
from jaxagents.envs.batched import BatchedEnv, cast_like
from jaxagents.envs.evaluation import Evaluation
from jaxagents.envs.policy import act, first_timestep, next_timestep
from jaxagents.envs.policy_state import changed_leaves
from jaxagents.history.fields import Fields
from jaxagents.history.steps import Steps, from_fields


def start(env: BatchedEnv, action_spec: PyTree, key: jax.Array, params: PyTree) -> CollectorState:
    """The first state, without its `env_params`, which `jit` would copy."""
    key, reset_key = jax.random.split(key)
    env_state, observation = env.start(jax.random.split(reset_key, env.num_envs), params)
    elapsed = jnp.zeros(env.num_envs, jnp.int32)
    action = specs.zero_spec_nest(action_spec, (env.num_envs,))
    later = jax.eval_shape(
        lambda *x: env.advance(_keys(env, key, jnp.uint32(0))[1], *x),
        *(env_state, action, elapsed, params),
    )
    # A scan's carry must have the dtypes that a step gives it.
    env_state, observation = jax.tree.map(
        cast_like, (env_state, observation), (later.env_state, later.observation)
    )
    timestep = first_timestep(observation, action, later.reward, later.info)
    return CollectorState(env_state, None, timestep, key, jnp.uint32(0), elapsed)


def collect(
    env: BatchedEnv,
    action_spec: PyTree,
    policy: Source,
    state: CollectorState,
    policy_state: PyTree,
    num_steps: int,
) -> tuple[CollectorState, dict[int, jax.Array], Steps]:
    """The work of `Collector.collect`. Of `policy_state`, it returns the leaves that change."""
    changed: set[int] = set()

    def step(carry: Any, keys: Any) -> tuple[Any, Fields]:
        before = jax.tree.leaves(carry[-1])  # Taken first, as a policy may edit its state in place.
        carry, row = _step(env, action_spec, state.env_params, policy, carry, keys)
        changed.update(changed_leaves(before, carry[-1]))
        # Without this, XLA works the step out again for each array that it fills.
        lanes, row = jax.lax.optimization_barrier((carry[:-1], row))
        return (*lanes, carry[-1]), row

    counts = state._count + jnp.arange(num_steps, dtype=jnp.uint32)
    keys = jax.vmap(lambda count: _keys(env, state.key, count))(counts)
    carry = (state.env_state, state.timestep, state._elapsed, policy_state)
    (env_state, timestep, elapsed, policy_state), rows = scan(step, carry, keys)
    # These flags follow from the others. In the loop, each would cost a kernel a step.
    ended = rows["terminated"] | rows["truncated"]
    is_first = jnp.concatenate([state.timestep.is_first[None], ended[:-1]])
    steps = from_fields(rows | {"is_first": is_first, "valid": jnp.ones_like(ended)})
    count = state._count + num_steps
    state = CollectorState(env_state, state.env_params, timestep, state.key, count, elapsed)
    leaves = jax.tree.leaves(policy_state)
    return state, {place: leaves[place] for place in changed}, steps


def evaluate(
    env: BatchedEnv,
    action_spec: PyTree,
    policy: Source,
    state: CollectorState,
    policy_state: PyTree,
    episodes_per_lane: int,
    max_steps: jax.Array,
) -> Evaluation:
    """The work of `Collector.evaluate`, from a first state."""
    state, policy_state = jax.lax.stop_gradient((state, policy_state))

    def step(loop: Any) -> Any:
        count, carry, so_far = loop
        keys = _keys(env, state.key, count)
        carry, row = _step(env, action_spec, state.env_params, policy, carry, keys)
        row["valid"] = jnp.ones_like(row["terminated"])
        return vary_alike((count + 1, carry, evaluation.with_step(so_far, row, max_steps)))

    carry = (state.env_state, state.timestep, state._elapsed, policy_state)
    loop = (state._count, carry, evaluation.no_episodes(state.timestep, episodes_per_lane))
    loop, _ = vary_alike((loop, (state.key, state.env_params)))
    loop = jax.lax.while_loop(lambda loop: evaluation.playing(loop[2], max_steps).any(), step, loop)
    return jax.lax.stop_gradient(loop[2].result())


def _keys(env: BatchedEnv, key: jax.Array, count: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The policy's key and the lanes', by step number, so it doesn't matter where calls end."""
    policy_key, env_key = jax.random.split(jax.random.fold_in(key, count))
    return policy_key, jax.random.split(env_key, (env.num_envs, 2))


def _step(
    env: BatchedEnv, action_spec: PyTree, params: PyTree, policy: Source, carry: Any, keys: Any
) -> tuple[Any, Fields]:
    env_state, timestep, elapsed, policy_state = carry
    policy_state, action, extras = act(policy, policy_state, timestep, keys[0], action_spec)
    out = env.advance(keys[1], env_state, action, elapsed, params)
    row = out._asdict() | {"observation": timestep.observation, "action": action, "extras": extras}
    env_state, ended = row.pop("env_state"), out.terminated | out.truncated
    timestep = next_timestep(out.observation, ended, timestep.valid, action, out.reward, out.info)
    return (env_state, timestep, jnp.where(ended, 0, elapsed + 1), policy_state), row
