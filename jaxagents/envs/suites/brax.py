"""Brax, bare or wrapped. Its `env_params` are a `System`, in place of the environment's own.

MuJoCo Playground shares all of this, since the wrappers of the two mix.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents import specs
from jaxagents._core.errors import mistake
from jaxagents._core.masking import where
from jaxagents.envs.env import Env, Restart, WrappedStep
from jaxagents.envs.suites import common
from jaxagents.envs.suites.common import is_a, variant

_EPISODE_KEYS = {"steps", "truncation", "episode_done", "episode_metrics"}
_COUNT, _PRESERVED = "AutoResetWrapper_done_count", "AutoResetWrapper_preserve_info"


def adapt(env: Any) -> Env:
    return physics_env(env, "sys", keeps_info=False)


def lanes_of(env: Any) -> int | None:
    """The `batch_size` that `envs.create` was given."""
    batched = [x for x in common.layers(env, "env") if is_a(x, "brax", "VmapWrapper")]
    return batched[-1].batch_size if batched else None


def physics_env(env: Any, model: str, keeps_info: bool) -> Env:
    """`model` is the attribute with the physics. `keeps_info`: the task's info outlives an end."""
    *wrappers, core = common.layers(env, "env", _is_core)
    theirs = [x for x in wrappers if _is_users(x)]
    repeat = 1
    for place, wrapper in enumerate(wrappers):
        if is_a(wrapper, "brax", "EpisodeWrapper") and not _is_users(wrapper):
            if all(_is_undone(x) and not _is_users(x) for x in wrappers[:place]):
                # No wrapper needs to see the repeat whole, so the collector can do it.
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
            env = variant(env, step=partial(_unless_done, env.step))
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
    return core if model is None else variant(core, **{attribute: model})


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
    ends: Any = None,
    _: None = None,
) -> Any:
    def step(state: Any, action: jax.Array) -> Any:
        state = _stack(wrappers[seam:], _with_model(core, attribute, model)).step(state, action)
        if ends is None:
            return state
        return state.replace(done=jnp.where(ends, jnp.ones_like(state.done), state.done))

    # An end from outside joins just above the suite's own time limit, if there is one.
    timed = (i for i, x in enumerate(wrappers) if is_a(x, "brax", "EpisodeWrapper"))
    seam = next(timed, len(wrappers))
    inner = variant([*wrappers, core][seam], step=step)
    # Brax edits a state's dicts in place, so it gets a copy.
    state = _stack(wrappers[:seam], inner).step(jax.tree.map(lambda x: x, state), action)
    done, truncated = state.done != 0, state.info.get("truncation", 0) != 0
    terminated = jnp.where(truncated, False, done)
    return state, state.obs, state.reward, terminated, truncated, state.info | state.metrics


def _outliving(wrappers: list[Any], core: Any, keeps_info: bool) -> dict[str, Any]:
    """The entries of `state.info` that the suite's own loop keeps, with True for a leaf to keep.

    What `reset` draws at random is drawn again, since it belongs with the new first state.
    """
    place = next((i for i, x in enumerate(wrappers) if _is_auto_reset(x)), None)
    if not keeps_info and not place:
        return {}
    key = jax.random.key(0)
    drawn = common.depends(lambda key: _stack(wrappers, core).reset(key).info, key)
    lost = set(_EPISODE_KEYS)
    if place is not None and (not keeps_info or vars(wrappers[place]).get("_full_reset")):
        lost |= jax.eval_shape(_stack(wrappers[place + 1 :], core).reset, key).info.keys()
    return {
        name: jax.tree.map(lambda x, always=name == _PRESERVED: always or not x, entry)
        for name, entry in drawn.items()
        if name not in lost or name == _PRESERVED
    }


def _keep(outliving: dict[str, Any], ended: Any, fresh: Any) -> Any:
    def keep(old: Any, new: Any) -> Any:
        def pick(is_kept: bool, *both: Any) -> Any:
            return both[0 if is_kept else 1]

        info = {
            name: jax.tree.map(pick, outliving.get(name, False), x, new.info[name])
            for name, x in old.info.items()
        }
        return new.replace(info=info)

    def is_state(x: Any) -> bool:
        return any(is_a(x, suite, "State") for suite in ("brax", "mujoco_playground"))

    is_node = lambda x: is_state(x) and hasattr(x, "info")  # noqa: E731
    return common.keep_nodes(is_node, keep, ended, fresh) if outliving else fresh
