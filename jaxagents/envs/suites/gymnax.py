"""gymnax 1.x. It goes through gymnax's own `step`, which resets, so that wrappers apply."""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents import specs
from jaxagents._core.errors import mistake
from jaxagents._core.types import PyTree
from jaxagents.envs.collector import Collector
from jaxagents.envs.suites.common import layers, required


class GymnaxCollector(Collector):
    """A `Collector` for a gymnax 1.x environment, wrapped or not.

    The specs, and `init` without `env_params`, use the environment's default parameters.
    """

    _final_observation = itemgetter("final_observation")

    def __init__(
        self, env: Any, num_envs: int, *, info_fn: Callable[[Any], PyTree] | None = None
    ) -> None:
        self._adapt(env, num_envs, {"info_fn": info_fn})

    def _adapt(self, env: Any, num_envs: int, options: dict[str, Any]) -> None:
        if not hasattr(env, "default_params"):
            fix = "Unpack it: env, params = gymnax.make(name)."
            raise TypeError(mistake("env", "a gymnax environment", type(env).__name__, fix))
        with jax.ensure_compile_time_eval():  # Spaces compute their bounds with JAX.
            params = self._default_params = env.default_params
            self._declared_spec = specs.from_gymnax(env.observation_space(params))
            action_spec = specs.from_gymnax(env.action_space(params))
        options = {"action_spec": action_spec} | options
        super().__init__(partial(_reset, env), partial(_step, env), num_envs, **options)
        if any(not type(x).__module__.startswith("gymnax.") for x in layers(env, "_env")[:-1]):
            _check_final_observation(env, params, action_spec)


def make(env: Any, num_envs: int | None, **options: Any) -> Collector:
    if options.get("resets") == "lazy":
        fix = "gymnax resets inside its own step. Pass reset_env and step_env to envs.Collector."
        raise ValueError(mistake("resets", "'eager' or 'auto'", "'lazy'", fix))
    made = object.__new__(GymnaxCollector)
    made._adapt(env, required(num_envs), options)
    return made


def _reset(env: Any, key: jax.Array, params: PyTree) -> Any:
    return env.reset(key, params)[::-1]


def _step(env: Any, key: jax.Array, state: PyTree, action: PyTree, params: PyTree) -> Any:
    result = env.step(key, state, action, params)
    if len(result) != 6:
        fix = "Older versions drop the final observation: pip install 'gymnax>=1.1'."
        raise TypeError(mistake("env.step", "gymnax 1.x's six values", len(result), fix))
    observation, state, *numbers, info = result
    return state, observation, *map(jnp.squeeze, numbers), info


def _check_final_observation(env: Any, params: PyTree, action_spec: PyTree) -> None:
    """Tries one step, since a wrapper may change the observation and forget the final one."""

    def first_step(key: jax.Array) -> Any:
        action = specs.clip(action_spec, specs.zero_spec_nest(action_spec))
        return _step(env, key, _reset(env, key, params)[0], action, params)

    # Compiled apart, so that it gives numbers even if the collector is made under `jit`.
    program = jax.jit(lambda: jax.vmap(first_step)(jax.random.split(jax.random.key(0), 8)))
    with jax.core.eval_context():
        _, seen, _, terminated, truncated, info = jax.device_get(program())
    going = ~np.logical_or(terminated, truncated)
    ours, theirs = jax.tree.leaves(seen), jax.tree.leaves(info["final_observation"])
    if list(map(np.shape, ours)) != list(map(np.shape, theirs)) or not all(
        np.allclose(a[going], b[going], equal_nan=True) for a, b in zip(ours, theirs, strict=True)
    ):
        fix = "A wrapper that changes the observation must change that entry of the info too."
        due = "the step's observation, where no episode ends"
        raise ValueError(mistake("info['final_observation']", due, "another", fix))
