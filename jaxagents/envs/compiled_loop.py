"""The compiled loop over an environment: start, take steps, or play episodes to their ends."""

from typing import Any, Protocol

import jax
import jax.numpy as jnp

from jaxagents import specs
from jaxagents._core.arrays import as_arrays
from jaxagents._core.checks import check_like
from jaxagents._core.devices import scan
from jaxagents._core.errors import mistake
from jaxagents._core.rows import mask
from jaxagents._core.types import PyTree
from jaxagents._core.unstable import vary_alike
from jaxagents.compiling.programs import Watched
from jaxagents.envs import evaluation
from jaxagents.envs.base import CollectorState
from jaxagents.envs.batched import BatchedEnv, cast_like
from jaxagents.envs.evaluation import Evaluation
from jaxagents.envs.outcome import Outcome, steps_from
from jaxagents.envs.policy import act, first_timestep, with_env_state
from jaxagents.envs.policy_state import changed_leaves
from jaxagents.history.fields import Fields
from jaxagents.history.steps import Steps, from_fields


class LoopEnv(Protocol):
    """What `collect` needs of an environment, be it written in JAX or on the host."""

    @property
    def action_spec(self) -> PyTree: ...

    def keys(self, key: jax.Array, count: jax.Array) -> tuple[jax.Array, Any]:
        """The policy's key and the lanes', by step number, so it doesn't matter where calls end."""

    def advance(
        self, keys: Any, env_state: PyTree, action: PyTree, elapsed: Any, params: PyTree, /
    ) -> Outcome: ...


def start(env: BatchedEnv, key: jax.Array, params: PyTree) -> CollectorState:
    """The first state, without its `env_params`, which `jit` would copy."""
    key, reset_key = jax.random.split(key)
    env_state, observation = env.start(jax.random.split(reset_key, env.num_envs), params)
    elapsed = jnp.zeros(env.num_envs, jnp.int32)
    action = specs.zero_spec_nest(env.action_spec, (env.num_envs,))
    try:
        later = jax.eval_shape(
            lambda *x: env.advance(env.keys(key, jnp.uint32(0))[1], *x),
            *(env_state, action, elapsed, params),
        )
    except (AttributeError, LookupError, TypeError) as error:
        if not isinstance(env_state, jax.Array) or isinstance(observation, jax.Array):
            raise
        found = f"an array and then a {type(observation).__name__}, on which step fails: {error}"
        fix = "If those are in gymnax's order, swap them, or pass the environment itself."
        raise TypeError(mistake("reset", "(env_state, observation)", found, fix)) from error
    # A scan's carry must have the dtypes that a step gives it.
    env_state, observation = jax.tree.map(
        cast_like, (env_state, observation), (later.env_state, later.observation)
    )
    timestep = first_timestep(observation, action, later.reward, later.info)
    return CollectorState(env_state, None, timestep, key, jnp.uint32(0), elapsed)


def collect(
    env: LoopEnv,
    policy: Watched,
    state: CollectorState,
    policy_state: PyTree,
    num_steps: int,
) -> tuple[CollectorState, dict[int, jax.Array], Steps]:
    """The work of `Collector.collect`. Of `policy_state`, it returns the leaves that change."""
    changed: set[int] = set()

    def step(carry: Any, keys: Any) -> tuple[Any, Fields]:
        before = jax.tree.leaves(carry[-1])  # Taken first, as a policy may edit its state in place.
        carry, row = _step(env, state.env_params, policy, carry, keys)
        del row["next_env_state"]
        changed.update(changed_leaves(before, carry[-1]))
        # Without this, XLA works the step out again for each array that it fills.
        lanes, row = jax.lax.optimization_barrier((carry[:-1], row))
        return (*lanes, carry[-1]), row

    counts = state._count + jnp.arange(num_steps, dtype=jnp.uint32)
    keys = jax.vmap(lambda count: env.keys(state.key, count))(counts)
    carry = (state.env_state, state.timestep, state._elapsed, policy_state)
    (env_state, timestep, elapsed, policy_state), rows = scan(step, carry, keys)
    steps = steps_from(state.timestep, rows)
    count = state._count + num_steps
    state = CollectorState(env_state, state.env_params, timestep, state.key, count, elapsed)
    leaves = jax.tree.leaves(policy_state)
    return state, {place: leaves[place] for place in changed}, steps


def evaluate(
    env: BatchedEnv,
    policy: Watched,
    state: CollectorState,
    policy_state: PyTree,
    episodes_per_lane: int,
    max_steps: jax.Array,
) -> Evaluation:
    """The work of `Collector.evaluate`, from a first state."""
    state, policy_state = jax.lax.stop_gradient((state, policy_state))

    def step(loop: Any) -> Any:
        count, carry, so_far = loop
        keys = env.keys(state.key, count)
        carry, row = _step(env, state.env_params, policy, carry, keys)
        return vary_alike((count + 1, carry, evaluation.with_step(so_far, row, max_steps)))

    carry = (state.env_state, state.timestep, state._elapsed, policy_state)
    loop = (state._count, carry, evaluation.no_episodes(state.timestep, episodes_per_lane))
    loop, _ = vary_alike((loop, (state.key, state.env_params)))
    loop = jax.lax.while_loop(lambda loop: evaluation.playing(loop[2], max_steps).any(), step, loop)
    return jax.lax.stop_gradient(loop[2].result())


def record(
    env: BatchedEnv,
    policy: Watched,
    view: Watched,
    state: CollectorState,
    policy_state: PyTree,
    max_steps: int,
) -> Steps:
    """The work of `Collector.record`, from a first state."""

    def look(env_state: PyTree) -> PyTree:
        structures = []

        # As plain leaves, even the arrays that MuJoCo Warp's lanes share get an axis of lanes.
        def leaves_of(lane: PyTree) -> list[Any]:
            with view.tracing(lane) as function:
                leaves, structure = jax.tree.flatten(as_arrays(function(lane), "view"))
            structures.append(structure)
            return leaves

        leaves = jax.vmap(leaves_of)(env_state)
        return jax.tree.unflatten(structures[0], leaves)

    def step(carry: Any, count: jax.Array) -> tuple[Any, Fields]:
        carry, row = _step(env, state.env_params, policy, carry, env.keys(state.key, count))
        row["next_observation"] = look(row.pop("next_env_state"))
        return carry, row | {"observation": None}

    carry = (state.env_state, state.timestep, state._elapsed, policy_state)
    rows = scan(step, carry, jnp.arange(max_steps, dtype=jnp.uint32))[1]
    rows["observation"] = jax.tree.map(
        lambda first, later: jnp.concatenate([cast_like(first, later)[None], later[:-1]]),
        *(look(state.env_state), rows["next_observation"]),
    )
    ended = (rows["terminated"] | rows["truncated"]).astype(jnp.int32)
    valid = ended.cumsum(0) == ended
    rows = mask(valid, rows)
    is_first = jnp.zeros_like(valid).at[0].set(True)
    return from_fields(rows | {"is_first": is_first, "valid": valid})


def _step(
    env: LoopEnv, params: PyTree, policy: Watched, carry: Any, keys: Any
) -> tuple[Any, Fields]:
    env_state, timestep, elapsed, policy_state = carry
    on_host = elapsed is None  # There the environment keeps its own state and time.
    seen = with_env_state(timestep, None if on_host else env_state)
    given = jax.tree.map(jax.typeof, policy_state)
    policy_state, action, extras = act(policy, policy_state, seen, keys[0], env.action_spec)
    _check_carried(jax.tree.map(jax.typeof, policy_state), given)
    out = env.advance(keys[1], env_state, action, elapsed, params)
    own = {"observation": timestep.observation, "action": action, "extras": extras}
    row = out.results() | own | {"next_env_state": out.next_env_state}
    if not on_host:
        elapsed = jnp.where(out.ended, 0, elapsed + 1)
    later = out.timestep(action)
    if out.filler is None:  # Making these flags anew would cost a kernel a step.
        later = later.replace(valid=timestep.valid)
    return (out.env_state, later, elapsed, policy_state), row


def _check_carried(returned: PyTree, given: PyTree) -> None:
    """A loop's carry keeps its types. One that began as a Python number may take any dtype."""
    like = "the policy_state that the policy was given"
    check_like(returned, "policy_state", given, like, dtypes=False)
    due = jax.tree.map(lambda x, old: x if old.weak_type else old, returned, given)
    check_like(returned, "policy_state", due, like)
