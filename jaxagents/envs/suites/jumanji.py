"""Jumanji. Its state holds the key, and it has no `env_params`."""

import functools
from typing import Any

import jax

from jaxagents import specs
from jaxagents._core.types import PyTree
from jaxagents.envs.collector import Collector
from jaxagents.envs.suites.agents import without_lone_axis
from jaxagents.envs.suites.common import collector, is_a, layers, refuse_params, rewrapped

_BATCH_OR_RESET = ("VmapWrapper", "AutoResetWrapper", "VmapAutoResetWrapper")


def make(env: Any, num_envs: int | None, **options: Any) -> Collector:
    *wrappers, base = layers(env, "_env")
    env = rewrapped(base, [x for x in wrappers if not is_a(x, "jumanji", *_BATCH_OR_RESET)], "_env")
    options.setdefault("action_spec", _converted(env.action_spec))
    reset, step = functools.partial(_reset, env), functools.partial(_step, env)
    return collector(
        reset, step, num_envs, options, observation_spec=_converted(env.observation_spec)
    )


def _converted(spec: Any) -> PyTree:
    """Our specs, in the containers that the values have. A nested spec has them as attributes."""

    def leaf(path: Any, _: Any) -> specs.Spec:
        names = [jax.tree_util.keystr((key,), simple=True) for key in path]
        own = functools.reduce(getattr, names, spec)
        kind = specs.BoundedTensorSpec if specs.is_bounded(own) else specs.TensorSpec
        return kind.from_spec(own)

    return jax.tree.map_with_path(leaf, jax.eval_shape(spec.generate_value))


def _reset(env: Any, key: jax.Array, params: None) -> Any:
    refuse_params(params)
    state, timestep = env.reset(key)
    return state, timestep.observation


def _step(env: Any, key: jax.Array, state: Any, action: PyTree, params: None) -> Any:
    state, timestep = env.step(state, action)
    terminated = timestep.last() & (timestep.discount == 0).all()
    truncated = timestep.last() & ~terminated
    reward = without_lone_axis(timestep.reward)
    return state, timestep.observation, reward, terminated, truncated, timestep.extras
