"""Jumanji, wrapped or not. It keeps its own observations, and has no `env_params`.

A last step whose discount is not 0 is a truncation. So is PacMan's time limit, since that game
hides its clock. Where there is a discount for each agent, `info["discount"]` is 0 for those who
have finished. Nothing outlives an episode: your wrappers' `reset` begins each one.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxagents import specs
from jaxagents._core.types import PyTree
from jaxagents.envs.env import Env, WrappedStep
from jaxagents.envs.suites import common
from jaxagents.envs.suites.agents import without_lone_axis
from jaxagents.envs.suites.common import is_a

_BATCH_OR_RESET = ("VmapWrapper", "AutoResetWrapper")
_LAST = 2  # Jumanji's `StepType.LAST`


def adapt(env: Any) -> Env:
    *wrappers, core = common.layers(env, "_env", lambda x: not is_a(x, "jumanji", "Wrapper"))
    theirs = [x for x in wrappers if common.overrides(x, "step", "jumanji")]
    reset, step = (functools.partial(f, wrappers, core) for f in (_reset, _step))
    lane = common.rewrapped(core, _one_lane(wrappers), "_env")
    rewards = jax.eval_shape(lane.reset, jax.random.key(0))[1].reward
    made = Env(
        reset,
        WrappedStep(step) if theirs else step,
        _converted(env.action_spec),
        observation_spec=_converted(env.observation_spec),
        agents=tuple(f"agent_{i}" for i in range(len(rewards) if rewards.ndim == 1 else 0)),
    )
    common.refuse_hidden_ends(made, theirs)
    return made


def _one_lane(wrappers: list[Any]) -> list[Any]:
    """The wrappers, where those that batch or reset only pass things on."""

    def pass_on(wrapper: Any, method: str, *args: Any) -> Any:
        state, timestep = getattr(wrapper._env, method)(*args)
        if vars(wrapper).get("next_obs_in_extras"):
            timestep = wrapper._maybe_add_obs_to_extras(timestep)
        return state, timestep

    forward = {name: functools.partialmethod(pass_on, name) for name in ("reset", "step")}
    return [
        common.neutral(x, "jumanji", _BATCH_OR_RESET, **forward)
        if is_a(x, "jumanji", *_BATCH_OR_RESET)
        else x
        for x in wrappers
    ]


def _converted(spec: Any) -> PyTree:
    """Our specs, in the containers that the values have. A nested spec has them as attributes."""

    def leaf(path: Any, _: Any) -> specs.Spec:
        names = [jax.tree_util.keystr((key,), simple=True) for key in path]
        own = functools.reduce(getattr, names, spec)
        kind = specs.BoundedTensorSpec if specs.is_bounded(own) else specs.TensorSpec
        return kind.from_spec(own)

    return jax.tree.map_with_path(leaf, jax.eval_shape(spec.generate_value))


def _reset(wrappers: list[Any], core: Any, key: jax.Array, params: None) -> Any:
    common.refuse_params(params)
    state, timestep = common.rewrapped(core, _one_lane(wrappers), "_env").reset(key)
    return state, timestep.observation


def _step(
    wrappers: list[Any],
    core: Any,
    key: jax.Array,
    state: Any,
    action: PyTree,
    params: None,
    at_limit: Any = None,
    _: None = None,
) -> Any:
    def step(at_limit: Any, state: Any, action: PyTree) -> Any:
        state, timestep = core.step(state, action)
        if is_a(core, "jumanji", "PacMan"):  # The one game that hides its clock.
            timed_out = (
                (state.dead != 1) & (state.pellets > 0) & (state.step_count >= core.time_limit)
            )
            timestep = timestep.replace(discount=jnp.where(timed_out, 1.0, timestep.discount))
        if at_limit is not None:
            last = jnp.where(at_limit, jnp.full_like(timestep.step_type, _LAST), timestep.step_type)
            timestep = timestep.replace(step_type=last)
        return state, timestep

    wrap = functools.partial(common.rewrapped, wrappers=_one_lane(wrappers), inner="_env")
    state, timestep = common.step_through(wrap, core, step, at_limit, state, action)
    terminated = timestep.last() & (timestep.discount == 0).all()
    truncated = timestep.last() & ~terminated
    reward, info = without_lone_axis(timestep.reward), timestep.extras
    if timestep.discount.size > 1:  # It is 0 for an agent who has finished.
        info = (info or {}) | {"discount": timestep.discount}
    return state, timestep.observation, reward, terminated, truncated, info
