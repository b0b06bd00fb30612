"""Collecting from gymnax."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.dtypes import canonicalize_dtype

from jaxagents import specs
from jaxagents._core.errors import mistake
from jaxagents._core.flags import not_flags, spoil
from jaxagents._core.types import PyTree
from jaxagents.envs.collector import Collector, CollectorState, Outcome


class GymnaxCollector(Collector):
    """A `Collector` for a gymnax 1.x environment, wrapped or not.

    The specs, and `init` without `env_params`, use the environment's default parameters.
    """

    def __init__(
        self, env: Any, num_envs: int, *, info_fn: Callable[[Any], PyTree] | None = None
    ) -> None:
        if not hasattr(env, "default_params"):
            fix = "Unpack it: env, params = gymnax.make(name)."
            raise TypeError(mistake("env", "a gymnax environment", type(env).__name__, fix))
        self._defaults = env.default_params
        with jax.ensure_compile_time_eval():  # Spaces compute their bounds with JAX.
            spaces = (env.action_space(self._defaults), env.observation_space(self._defaults))
            action_spec, observation_spec = map(specs.from_gymnax, spaces)

        def reset(key: jax.Array, params: PyTree) -> Any:
            return env.reset(key, params)[::-1]

        super().__init__(reset, env.step, num_envs, action_spec=action_spec, info_fn=info_fn)
        # A few environments declare one dtype and give another. Then what they give counts.
        declared = specs.map_specs(
            lambda x: (x.shape, canonicalize_dtype(x.dtype)), observation_spec
        )
        if declared == specs.map_specs(lambda x: (x.shape, x.dtype), self.observation_spec):
            self._known_spec.cell_contents = observation_spec

    def init(self, key: jax.Array, env_params: PyTree = None) -> CollectorState:
        return super().init(key, self._defaults if env_params is None else env_params)

    def _advance(
        self, keys: jax.Array, env_state: PyTree, action: PyTree, elapsed: jax.Array, params: PyTree
    ) -> Outcome:
        # gymnax's own `step`, which resets: calling `step_env` would bypass its wrappers.
        result = self._step(keys[0], env_state, action, params)
        if len(result) != 6:
            fix = "Older versions drop the final observation: pip install 'gymnax>=1.1'."
            raise TypeError(mistake("env.step", "gymnax 1.x's six values", len(result), fix))
        observation, env_state, reward, terminated, truncated, info = result
        reward, terminated, truncated = map(jnp.squeeze, (reward, terminated, truncated))
        reward = spoil(not_flags(terminated, truncated), reward.astype(float))
        ends = (terminated.astype(bool), truncated.astype(bool))
        return Outcome(env_state, observation, info["final_observation"], reward, *ends, info)
