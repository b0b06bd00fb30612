"""Brax, bare or from `envs.create`. Its `env_params` are a `System`, in place of its own.

A bare environment has no time limit. That of `envs.create` truncates, and its `batch_size` is the
default `num_envs`. Brax needs `mujoco<4`.

Brax's auto-reset replays one cached first state for ever, but a collector draws a fresh one for
each episode. Unlike Brax's own action repeat, it stops at an end in an inner step. A repeat that
lies inside a wrapper of yours counts as one step.

What a wrapper outside the auto-reset keeps in `state.info` outlives an episode. But an entry that
`reset` draws, or takes from the model, is made anew, since it belongs with the new first state.

The wrapper for domain randomisation is refused. Pass its axes as `env_params_axes`, and its models
to `init`.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents import specs
from jaxagents._core.errors import mistake
from jaxagents._core.rows import where
from jaxagents.envs.env import Env, Restart, WrappedStep
from jaxagents.envs.suites import common
from jaxagents.envs.suites.common import is_a, variant

_END_KEYS = {"truncation", "episode_done"}
_EPISODE_KEYS = {"steps", "episode_metrics", *_END_KEYS}
_COUNT, _PRESERVED = "AutoResetWrapper_done_count", "AutoResetWrapper_preserve_info"


def adapt(env: Any) -> Env:
    return physics_env(env, "sys", keeps_info=False)


def lanes_of(env: Any) -> int | None:
    """The `batch_size` that `envs.create` was given."""
    batched = [x for x in common.layers(env, "env") if is_a(x, "brax", "VmapWrapper")]
    return batched[-1].batch_size if batched else None


def physics_env(env: Any, model: str, keeps_info: bool) -> Env:
    """The adapter of Brax and of MuJoCo Playground, whose wrappers mix.

    Args:
        model: The name of the attribute that holds the physics.
        keeps_info: Whether the suite's auto-reset keeps `state.info`.
    """
    *wrappers, core = common.layers(env, "env", _is_core)
    theirs = [x for x in wrappers if _is_users(x)]
    repeat = 1
    for place, wrapper in enumerate(wrappers):
        if is_a(wrapper, "brax", "EpisodeWrapper") and not _is_users(wrapper):
            if all(_is_undone(x) and not _is_users(x) for x in wrappers[:place]):
                # Only wrappers that we undo lie outside this one, so the collector takes over its
                # repeat. Unlike Brax, it stops repeating when the episode ends.
                repeat = wrapper.action_repeat
                length = -(-wrapper.episode_length // repeat) * repeat
                wrappers[place] = common.clone(wrapper, action_repeat=1, episode_length=length)
            break
    reset, step = partial(_reset, wrappers, core, model), partial(_step, wrappers, core, model)
    logs = theirs or any(is_a(x, "brax", "EvalWrapper") for x in wrappers)
    made = Env(
        reset,
        WrappedStep(step) if logs else step,
        specs.BoundedTensorSpec((env.action_size,), np.float32, -1, 1),
        restart=Restart(reset, partial(_keep, _outliving(wrappers, core, keeps_info))),
        action_repeat=repeat,
    )
    common.refuse_hidden_ends(made, theirs)
    return made


def opened(env: Any) -> Any:
    """A wrapped environment as one lane that never resets by itself."""
    *wrappers, core = common.layers(env, "env", _is_core)
    return _stack(wrappers, core)


def _is_core(env: Any) -> bool:
    is_env = is_a(env, "brax", "PipelineEnv") or is_a(env, "mujoco_playground", "MjxEnv")
    is_inner = vars(env).get("env") is not None and not hasattr(vars(env)["env"], "action_size")
    return is_inner or (is_env and not is_a(env, "mujoco_playground", "Wrapper"))


def _is_users(wrapper: Any) -> bool:
    return all(common.overrides(wrapper, "step", x) for x in ("brax", "mujoco_playground"))


def _is_auto_reset(wrapper: Any) -> bool:
    is_playgrounds = is_a(wrapper, "mujoco_playground", "BraxAutoResetWrapper")
    return is_playgrounds or is_a(wrapper, "brax", "AutoResetWrapper")


def _is_undone(wrapper: Any) -> bool:
    return _is_auto_reset(wrapper) or is_a(wrapper, "brax", "VmapWrapper")


def _stack(wrappers: list[Any], env: Any) -> Any:
    """`env` in copies of `wrappers` that neither batch nor reset, and that lose no end."""
    for wrapper in reversed(wrappers):
        if is_a(wrapper, "brax", "DomainRandomizationVmapWrapper") or is_a(
            wrapper, "mujoco_playground", "BraxDomainRandomizationVmapWrapper"
        ):
            fix = "Leave it off. Pass its axes as env_params_axes, and its models to init."
            raise ValueError(mistake("env", "one model", type(wrapper).__name__, fix))
        if is_a(wrapper, "brax", "EpisodeWrapper") and wrapper.action_repeat > 1:
            env = common.WithStep(env, partial(_unless_done, env.step))
        wrapper = variant(wrapper, env=env)
        if is_a(wrapper, "mujoco_playground", "BraxAutoResetWrapper"):
            where_from = "mujoco_playground", ("BraxAutoResetWrapper",)
            wrapper = common.neutral(wrapper, *where_from, reset=_count_from_0, step=_count_ends)
        elif _is_undone(wrapper):
            forward = dict(reset=lambda x, *a: x.env.reset(*a), step=lambda x, *a: x.env.step(*a))
            wrapper = common.neutral(
                wrapper, "brax", ("AutoResetWrapper", "VmapWrapper"), **forward
            )
        env = wrapper
    return env


def _count_from_0(wrapper: Any, key: jax.Array) -> Any:
    state = wrapper.env.reset(key)
    return state.replace(info=state.info | {_COUNT: jnp.zeros((), int)})


def _count_ends(wrapper: Any, state: Any, action: jax.Array) -> Any:
    state = wrapper.env.step(state, action)
    counts = {name: x + (state.done != 0) for name, x in state.info.items() if name == _COUNT}
    return state.replace(info=state.info | counts)


def _unless_done(step: Any, state: Any, action: jax.Array) -> Any:
    """A step inside Brax's own repeat, which would go on past an end."""
    later = step(jax.tree.map(lambda x: x, state), action)

    def held(old: Any, new: Any) -> Any:
        done = state.done != 0
        return new.where(done, old) if _is_mjx_data(new) else where(done, old, new)

    ended = state.replace(reward=jnp.zeros_like(later.reward))
    return jax.tree.map(held, ended, later, is_leaf=_is_mjx_data)


def _is_mjx_data(x: Any) -> bool:
    return is_a(x, "mujoco", "Data") and hasattr(x, "where") and not is_a(x, "brax", "State")


def _with_model(core: Any, attribute: str, model: Any) -> Any:
    return variant(core, **{} if model is None else {attribute: model})


def _reset(wrappers: list[Any], core: Any, attribute: str, key: jax.Array, model: Any) -> Any:
    state = _stack(wrappers, _with_model(core, attribute, model)).reset(key)
    return state, state.obs


def _step(
    wrappers: list[Any],
    core: Any,
    attribute: str,
    key: jax.Array,
    state: Any,
    action: jax.Array,
    model: Any,
    at_limit: Any = None,
    _: None = None,
) -> Any:
    # The collector's time limit is applied just outside the first EpisodeWrapper, if any.
    timed = (i for i, x in enumerate(wrappers) if is_a(x, "brax", "EpisodeWrapper"))
    seam, core = next(timed, len(wrappers)), _with_model(core, attribute, model)
    outer, inner = partial(_stack, wrappers[:seam]), partial(_stack, wrappers[seam:])

    def step(at_limit: Any, *args: Any) -> Any:
        state = common.step_through(inner, core, lambda _, *x: core.step(*x), None, *args)
        if at_limit is None:
            return state
        flags = {name: state.info[name] for name in state.info.keys() & _END_KEYS}
        done, flags = jax.tree.map(
            lambda x: jnp.where(at_limit, jnp.ones_like(x), x), (state.done, flags)
        )
        return state.replace(done=done, info=state.info | flags)

    # Brax edits a state's dicts in place, so it gets a copy.
    state = jax.tree.map(lambda x: x, state)
    state = common.step_through(outer, inner(core), step, at_limit, state, action)
    done, truncated = state.done != 0, state.info.get("truncation", 0) != 0
    terminated = jnp.where(truncated, False, done)
    return state, state.obs, state.reward, terminated, truncated, state.info | state.metrics


def _outliving(wrappers: list[Any], core: Any, keeps_info: bool) -> set[str]:
    """The entries of `state.info` that the suite's own loop keeps."""

    def entries(wrappers: list[Any]) -> set[str]:
        return set(jax.eval_shape(_stack(wrappers, core).reset, jax.random.key(0)).info)

    place = next((i for i, x in enumerate(wrappers) if _is_auto_reset(x)), None)
    if place is None:
        return set()
    if keeps_info and not vars(wrappers[place]).get("_full_reset"):
        return entries(wrappers) - _EPISODE_KEYS
    if not keeps_info and place == 0:
        return set()
    return entries(wrappers) - (entries(wrappers[place + 1 :]) - {_PRESERVED})


def _keep(outliving: set[str], ended: Any, fresh: Any, drawn: Any) -> Any:
    """What `reset` draws, or takes from the model, belongs with the new first state."""

    def keep(new: Any, old: Any, drawn: Any) -> Any:
        info = {name: new.info[name] for name in old.info}
        for name in outliving & info.keys():
            flags = False if name == _PRESERVED else drawn.info[name]
            pair = info[name], old.info[name]
            info[name] = jax.tree.map(lambda is_new, a, b: a if is_new else b, flags, *pair)
        return new.replace(info=info)

    def is_state(x: Any) -> bool:
        is_suites = is_a(x, "brax", "State") or is_a(x, "mujoco_playground", "State")
        return is_suites and hasattr(x, "info")

    return common.keep_nodes(is_state, keep, fresh, ended, drawn()) if outliving else fresh
