"""gymnax 1.x, wrapped or not. Its `env_params` are its `EnvParams`, and it has its own two flags.

The adapter goes through gymnax's own `step`, so wrappers and overrides apply. A wrapper that
changes the observation must change `info["final_observation"]` too. The wrappers for Brax and
dm_env are refused.

The figures of `LogWrapper`, and the state of your own wrappers, outlive an episode. A wrapper of
yours that has state expects the reset inside `step`, and so does an overridden `step` that may
change the state. Resets are then eager, and if you `replace` one of the `Env`'s functions you must
give a `restart` too.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents import specs
from jaxagents._core.errors import mistake
from jaxagents._core.rows import where
from jaxagents._core.types import PyTree
from jaxagents._core.unstable import outside_any_trace
from jaxagents.envs.env import RESET_KEYS, Env, Restart, WrappedStep
from jaxagents.envs.suites import common
from jaxagents.envs.suites.common import OWN_ENV, is_a, names_of, overrides


def adapt(env: Any) -> Env:
    if is_a(env, "gymnax", "GymnaxToDmEnvWrapper", "GymnaxToBraxWrapper"):
        fix = "It hides the final observation. Pass the environment inside it."
        raise TypeError(mistake("env", "gymnax's own interface", type(env).__name__, fix))
    *wrappers, core = stack = common.layers(env, "_env", lambda x: is_a(x, "gymnax", "Environment"))
    if is_a(core, "craftax", "EnvironmentAutoReset", "EnvironmentNoAutoReset"):
        found, fix = f"Craftax inside the wrapper {names_of(wrappers)}", "Pass it bare."
        raise TypeError(mistake("env", "gymnax's wrappers round a gymnax environment", found, fix))
    common.refuse_dead_overrides(wrappers, "gymnax")
    with jax.ensure_compile_time_eval():  # Spaces compute their bounds with JAX.
        params = env.default_params
        observation_spec = specs.from_gymnax(env.observation_space(params))
        action_spec = specs.from_gymnax(env.action_space(params))

    reset, step = partial(_reset, env), partial(_step, wrappers, core)
    theirs = [x for x in stack if overrides(x, "step", "gymnax")]
    states = [jax.eval_shape(x.reset, jax.random.key(0), params)[1] for x in stack if theirs]
    carries = bool(theirs) and _may_carry_state(core, states[-1], params, action_spec)
    holders = [
        type(x).__name__
        for x in common.with_own_state(stack, states) + [core] * carries
        if not is_a(x, "gymnax", "LogWrapper", "StickyActionWrapper")
    ]
    # gymnax's own loop would skip an overridden `reset` after the first episode.
    resets = [x for x in stack if overrides(x, "reset", "gymnax") and x not in theirs]
    sticky = [x for x in wrappers if is_a(x, "gymnax", "StickyActionWrapper")]
    own_loop = holders or ((theirs or sticky) and not resets)
    if theirs:
        _check_final_observation(env, params, action_spec)
    return Env(
        reset,
        WrappedStep(step, reset if own_loop else None) if wrappers or theirs else step,
        action_spec,
        restart=Restart(reset, partial(common.keep_logs, "gymnax", holders)),
        params=params,
        observation_spec=observation_spec,
    )


def _may_carry_state(core: Any, state: PyTree, params: PyTree, action_spec: PyTree) -> bool:
    """Whether an overridden `step` or an inner environment may keep state across an end."""
    if not overrides(core, "step", "gymnax") or not is_a(core, "gymnax", "Environment"):
        return bool(_inner_envs(core))
    stock = common.stock_class(core, "gymnax", ("Environment",))
    states: list[Any] = []

    def noted(env: Any, *args: Any, **kwargs: Any) -> Any:
        result = stock.step(env, *args, **kwargs)
        states.append(jax.tree.leaves(result[1]))
        return result

    def step(*args: Any) -> None:
        env = common.beneath(core, "gymnax", ("Environment",), step=noted)
        states.append(jax.tree.leaves(env.step(*args, params)[1]))

    jax.eval_shape(step, jax.random.key(0), state, specs.zero_spec_nest(action_spec))
    return len(states) < 2 or list(map(id, states[-1])) != list(map(id, states[-2]))


def _reset_key(step_key: jax.Array) -> jax.Array:
    return jax.random.split(step_key)[1]


def _reset(env: Any, key: jax.Array, params: PyTree) -> Any:
    return env.reset(key, params)[::-1]


def _step(
    wrappers: list[Any],
    core: Any,
    key: jax.Array,
    state: PyTree,
    action: PyTree,
    params: PyTree,
    at_limit: Any = None,
    reset_key: Any = None,
) -> Any:
    def step(
        at_limit: Any, key: jax.Array, state: PyTree, action: PyTree, params: PyTree = None
    ) -> Any:
        inner = partial(_step_without_reset, core) if reset_key is None else core.step
        *now, reward, terminated, truncated, info = _checked(inner(key, state, action, params))
        if at_limit is not None:
            truncated = jnp.logical_or(truncated, at_limit)
            if reset_key is not None:
                now = where(at_limit, list(core.reset(reset_key, params)), now)
        return *now, reward, terminated, truncated, info

    RESET_KEYS.get([]).append((key, _reset_key))
    wrap = partial(common.rewrapped, wrappers=wrappers, inner="_env")
    result = common.step_through(wrap, core, step, at_limit, key, state, action, params)
    observation, state, *numbers, info = _checked(result)
    observation = info["final_observation"] if reset_key is None else observation
    return state, observation, *map(jnp.squeeze, numbers), info


def _inner_envs(env: Any) -> dict[str, Any]:
    """An `Environment` may itself be a wrapper."""
    return {n: x for n, x in vars(env).items() if is_a(x, "gymnax", "Environment", "GymnaxWrapper")}


def _step_without_reset(env: Any, *args: Any, **kwargs: Any) -> Any:
    inner = {
        name: common.WithStep(x, partial(_step_without_reset, x))
        for name, x in _inner_envs(env).items()
    }
    return common.step_without_reset(common.variant(env, **inner), "reset_env", *args, **kwargs)[0]


def _checked(result: Any) -> Any:
    if len(result) != 6:
        fix = "Older versions drop the final observation: pip install 'gymnax>=1.1'."
        raise TypeError(mistake("env.step", "gymnax 1.x's six values", len(result), fix))
    if "final_observation" not in result[-1]:
        raise TypeError(mistake("env.step", "info['final_observation']", "none", OWN_ENV))
    return result


def _check_final_observation(env: Any, params: PyTree, action_spec: PyTree) -> None:
    """Tries one step, since a wrapper may change the observation and forget the final one."""

    def first_step(key: jax.Array) -> Any:
        action = specs.clip(action_spec, specs.zero_spec_nest(action_spec))
        return _checked(env.step(key, env.reset(key, params)[1], action, params))

    # Compiled apart, so that it gives numbers even if the collector is made under `jit`.
    program = jax.jit(lambda: jax.vmap(first_step)(jax.random.split(jax.random.key(0), 8)))
    with outside_any_trace():
        seen, _, _, terminated, truncated, info = jax.device_get(program())
    going = ~np.logical_or(terminated, truncated).reshape(8)
    ours, theirs = jax.tree.leaves(seen), jax.tree.leaves(info["final_observation"])
    if list(map(np.shape, ours)) != list(map(np.shape, theirs)) or not all(
        np.allclose(a[going], b[going], equal_nan=True) for a, b in zip(ours, theirs, strict=True)
    ):
        fix = "A wrapper that changes the observation must change that entry of the info too."
        due = "the step's observation, where no episode ends"
        raise ValueError(mistake("info['final_observation']", due, "another", fix))
