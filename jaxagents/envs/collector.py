"""`Collector`: steps from any JAX environment."""

from collections.abc import Callable
from functools import cached_property, lru_cache, partial
from typing import Any

import jax
from jax.dtypes import canonicalize_dtype

from jaxagents import specs
from jaxagents._core.checks import check_shape
from jaxagents._core.errors import check_choice, mistake, static_int
from jaxagents._core.types import PyTree
from jaxagents.compiling.programs import Programs, Watched
from jaxagents.envs import compiled_loop
from jaxagents.envs.base import BaseCollector, CollectorState
from jaxagents.envs.batched import BatchedEnv
from jaxagents.envs.env import Env, Reset, Step
from jaxagents.envs.evaluation import Evaluation
from jaxagents.envs.policy import Policy, policy_programs
from jaxagents.envs.policy_state import Carried, own_arrays
from jaxagents.envs.resets import Resets
from jaxagents.history import Steps

# How the adapters reach a user's subclasses and wrappers, whose code is then watched too.
_ADAPTERS_READ = {"reset", "step", "reset_env", "step_env", "init", "_init", "_step"}
_ADAPTERS_READ |= {"env", "_env", "_core", "_wrappers"}


class Collector(BaseCollector):
    """Runs lanes of a JAX environment that is given as two functions.

    `make_collector` gives one of these for any JAX environment, and is the usual way. The methods
    are those of `BaseCollector`.

    Resets are *eager* or *lazy*. Eager ones reset every lane at every step, and keep the result
    where an episode ended. That suits a cheap reset, such as a few random numbers. Lazy ones reset
    or restart only the lanes that ended. That suits one that costs as much as a step or more, such
    as making a level. Both give the same steps, up to rounding: each lane gets a fresh reset from
    its own key, never one from a pool.

    Lazy resets work under `vmap` and when sharded. On a GPU they make the host wait twice a step.
    Under `grad`, and with `rbg` keys, resets are eager whatever you ask for. So they are on several
    CPU devices with JAX 0.10's persistent cache, from which lazy ones would hang.

    Args:
        reset: One lane's, as in `Env`.
        step: One lane's, as in `Env`.
        num_envs: How many lanes.
        action_spec: One lane's action.
        max_episode_steps: Truncates an episode at this many of the agent's steps.
        action_repeat: Takes each action this many times, or until an end, and sums the rewards.
        info_fn: Picks what to keep of one lane's `info`; by default nothing.
        resets: `"eager"`, `"lazy"`, or `"auto"` to judge from the traced `reset` and `step`.
        env_params_axes: Which parts of `env_params` have an axis of lanes, as in `jax.vmap`.

    Examples:
        >>> import jaxagents as ja
        >>> def reset(key, params):
        ...     return 0, 0.0
        >>> def step(key, t, action, params):
        ...     return t + 1, action, 1.0, t == 2, False, {}
        >>> collector = ja.envs.Collector(reset, step, 2, action_spec=ja.specs.TensorSpec(()))
        >>> collector.observation_spec.shape
        ()
    """

    def __init__(
        self,
        reset: Reset,
        step: Step,
        num_envs: int,
        *,
        action_spec: PyTree,
        max_episode_steps: int | None = None,
        action_repeat: int | None = None,
        info_fn: Callable[[Any], PyTree] | None = None,
        resets: Resets = "eager",
        env_params_axes: PyTree = None,
    ) -> None:
        check_choice(resets, "resets", Resets)
        if max_episode_steps is not None:
            max_episode_steps = static_int(max_episode_steps, "max_episode_steps", 1)
        repeat = 1 if action_repeat is None else static_int(action_repeat, "action_repeat", 1)
        self._env = Env(reset, step, action_spec)
        self._options = (max_episode_steps, repeat, info_fn, resets, env_params_axes)
        self._seen_spec: PyTree = None
        self.num_envs = static_int(num_envs, "num_envs", 1)
        self.action_spec, self.agents = self._env.action_spec, ()

    @property
    def observation_spec(self) -> PyTree:
        """One lane's observation, as of the last `init`. Call that first if it needs parameters.

        It is the declared spec if the observations have its shapes and dtypes, and else theirs.
        """
        if self._seen_spec is None:
            try:
                jax.eval_shape(lambda: self.init(jax.random.key(0)))
            except (AttributeError, TypeError) as error:
                fix = "If the environment needs parameters, call init(key, env_params) first."
                raise TypeError(mistake("observation_spec", "shapes", repr(error), fix)) from error
        return _true_spec(self._seen_spec, self._env.observation_spec)

    def _start(self, key: jax.Array, env_params: PyTree, lanes: int) -> CollectorState:
        if env_params is None:  # A copy, since the state may be donated.
            env_params = jax.tree.map(_copy, self._env.params)
        env_params = own_arrays(env_params, "env_params")
        with self._programs(key) as loops:
            state = loops(lanes).start(key, env_params)
        self._seen_spec = jax.tree.map(
            lambda x: specs.TensorSpec(x.shape[1:], x.dtype), state.timestep.observation
        )
        return state.replace(env_params=env_params)

    def _collect(
        self, state: CollectorState, policy: Policy, carried: Carried, num_steps: int
    ) -> tuple[CollectorState, Steps]:
        check_shape(state._elapsed, "state", (self.num_envs,), "this collector's lanes")
        if (params := own_arrays(state.env_params, "env_params")) is not state.env_params:
            state = state.replace(env_params=params)
        state, changed, steps = self._play("collect", state, policy, carried, num_steps)
        carried.update(changed)
        return state, steps

    def _evaluate(self, *arguments: Any) -> Evaluation:
        return self._play("evaluate", *arguments)

    def _record(self, start: Callable[[], CollectorState], *arguments: Any) -> Steps:
        return self._play("record", start(), *arguments)

    def _play(self, loop: str, state: Any, policy: Policy, carried: Carried, *more: Any) -> Any:
        """Runs that loop of `_Played`, compiled for the environment and policy as they now are."""
        arguments, lanes = (state.key, carried.leaves), len(state._elapsed)
        with self._programs(state.key) as loops, loops(lanes).policies.of(policy, arguments) as own:
            return getattr(own, loop)(state, carried.plain, *more)

    @cached_property
    def _programs(self) -> "Callable[[PyTree], Watched[Callable[[int], _Loops]]]":
        """For the environment's code as it now is, the compiled loops for each number of lanes."""
        env, options = self._env, self._options

        def build(watched: Watched) -> Callable[[int], _Loops]:
            return lru_cache(8)(lambda lanes: _Loops(BatchedEnv(env, lanes, *options, watched)))

        functions = dict(reset=env.reset, step=env.step, restart=env.restart, info_fn=options[2])
        fix = "Keep what changes in env_params."
        programs = Programs(build, "the environment", fix, attributes=_ADAPTERS_READ)
        return partial(programs.of, functions)


class _Loops:
    """What is compiled for one environment."""

    def __init__(self, env: BatchedEnv) -> None:
        self.start = jax.jit(partial(compiled_loop.start, env))
        self.policies = policy_programs(partial(_Played, env))


class _Played:
    """What is compiled for one environment and one policy."""

    def __init__(self, env: BatchedEnv, policy: Watched) -> None:
        def compiled(loop: Callable[..., Any], *more: Any) -> Callable[..., Any]:
            return jax.jit(partial(loop, env, policy, *more), static_argnums=2)

        self.collect = compiled(compiled_loop.collect)
        self.evaluate = compiled(compiled_loop.evaluate)
        fix = "Make it a function of the state alone."
        self._views = Programs(partial(compiled, compiled_loop.record), "view", fix)

    def record(self, state: Any, policy_state: PyTree, view: Any, max_steps: int) -> Steps:
        with self._views.of(view, state) as program:
            return program(state, policy_state, max_steps)


def spec_of(values: PyTree, declared: PyTree = None) -> PyTree:
    """The specs of some arrays: the `declared` ones, if they have those shapes and dtypes."""
    return _true_spec(jax.tree.map(lambda x: specs.TensorSpec(x.shape, x.dtype), values), declared)


def _true_spec(seen: PyTree, declared: PyTree) -> PyTree:
    # A few environments declare one dtype and give another. Then what they give counts.
    layouts = (
        specs.map_specs(lambda x: (x.shape, canonicalize_dtype(x.dtype)), spec)
        for spec in (seen, declared)
    )
    return declared if next(layouts) == next(layouts) else seen


def _copy(leaf: Any) -> Any:
    return leaf.copy() if isinstance(leaf, jax.Array) else leaf
