"""Brax, bare or wrapped. Its `env_params` are a `System`, in place of the environment's own."""

from functools import partial
from typing import Any

import jax
import numpy as np

from jaxagents import specs
from jaxagents._core.errors import mistake
from jaxagents.envs.collector import Collector
from jaxagents.envs.suites.common import clone, collector, is_a, layers, rewrapped


def make(env: Any, num_envs: int | None, **options: Any) -> Collector:
    return physics_collector(env, num_envs, "sys", options)


def physics_collector(env: Any, num_envs: Any, model: str, options: dict[str, Any]) -> Collector:
    """For Brax and Playground, whose wrappers mix. `model` is the attribute with the physics."""
    *wrappers, base = layers(env, "env")
    kept = []
    for wrapper in wrappers:
        if "DomainRandomization" in type(wrapper).__name__:
            fix = "Leave it off. Pass its axes as env_params_axes, and its models to init."
            raise ValueError(mistake("env", "one model", type(wrapper).__name__, fix))
        if is_a(wrapper, "brax", "VmapWrapper"):
            num_envs = wrapper.batch_size if num_envs is None else num_envs
        # Their auto-resets lose the final observation, and replay one first state for ever.
        elif type(wrapper).__name__ not in ("AutoResetWrapper", "BraxAutoResetWrapper"):
            kept.append(wrapper)
    build = partial(_with_model, base, kept, model)
    options = {
        "action_spec": specs.BoundedTensorSpec((env.action_size,), np.float32, -1, 1)
    } | options
    return collector(partial(_reset, build), partial(_step, build), num_envs, options)


def _with_model(env: Any, wrappers: list[Any], attribute: str, model: Any) -> Any:
    if model is not None:
        env = clone(env)
        setattr(env, attribute, model)
    return rewrapped(env, wrappers, "env")


def _reset(build: Any, key: jax.Array, model: Any) -> Any:
    state = build(model).reset(key)
    return state, state.obs


def _step(build: Any, key: jax.Array, state: Any, action: jax.Array, model: Any) -> Any:
    state = build(model).step(state, action)
    done, truncated = state.done != 0, state.info.get("truncation", 0) != 0
    terminated = jax.numpy.where(truncated, False, done)
    return state, state.obs, state.reward, terminated, truncated, state.info | state.metrics
