"""`Collector`: steps from any JAX environment."""

from collections.abc import Callable
from functools import cached_property, lru_cache, partial
from typing import Any

import jax
from jax.dtypes import canonicalize_dtype

from jaxagents import specs
from jaxagents._core.checks import check_shape
from jaxagents._core.draws import as_key
from jaxagents._core.errors import check_choice, mistake, static_int
from jaxagents._core.types import PyTree, Tree
from jaxagents.compiling.programs import Programs, Watched
from jaxagents.envs import compiled_loop, evaluation
from jaxagents.envs.base import BaseCollector, CollectorState
from jaxagents.envs.batched import BatchedEnv
from jaxagents.envs.env import Env, Reset, Step
from jaxagents.envs.evaluation import MOST_STEPS, Evaluation
from jaxagents.envs.policy import Policy, policy_programs
from jaxagents.envs.policy_state import Carried, split
from jaxagents.envs.resets import Resets
from jaxagents.history import Steps

# How the adapters reach a user's subclasses and wrappers, whose code is then watched too.
_ADAPTERS_READ = {"reset", "step", "reset_env", "step_env", "init", "_init", "_step"}
_ADAPTERS_READ |= {"env", "_env", "_core", "_wrappers"}


class Collector(BaseCollector):
    """Runs `num_envs` lanes of a JAX environment, and restarts each when its episode ends.

    Args:
        reset, step, action_spec: One lane's, as in `Env`.
        num_envs: How many lanes.
        max_episode_steps: Truncates an episode at this many of the agent's steps.
        action_repeat: Takes each action this many times, or until an end, and sums the rewards.
        info_fn: Picks what to keep of one lane's `info`; by default nothing.
        resets: `"eager"` resets every lane at every step and selects. `"lazy"` resets only the
            lanes that ended, for costly resets. `"auto"` picks. All give the same steps.
        env_params_axes: Which parts of `env_params` have an axis of lanes, as in `jax.vmap`.

    >>> def reset(key, params):
    ...     return 0, 0
    >>> def step(key, t, action, params):
    ...     return t + 1, t + 1, action, t == 2, False, {}
    >>> collector = Collector(reset, step, 2, action_spec=specs.TensorSpec(()))
    >>> def policy(wages, timestep, key):
    ...     return wages, wages, None
    >>> wages = jax.numpy.array([1.0, 2.0])
    >>> collector.evaluate(jax.random.key(0), policy, wages, max_steps=10).returns.tolist()
    [[3.0, 6.0]]
    """

    _made_anew: tuple[str, ...] = ("_loops",)  # What a pickle leaves out.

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
            if max_episode_steps > MOST_STEPS:
                due, fix = f"at most {MOST_STEPS}", "For no limit, pass None."
                raise ValueError(mistake("max_episode_steps", due, max_episode_steps, fix))
        repeat = 1 if action_repeat is None else static_int(action_repeat, "action_repeat", 1)
        self._env = Env(reset, step, action_spec)
        self._options = (max_episode_steps, repeat, info_fn, resets, env_params_axes)
        self._seen_spec: PyTree = None
        self.num_envs = static_int(num_envs, "num_envs", 1)
        self.action_spec, self.agents = self._env.action_spec, ()

    @property
    def observation_spec(self) -> PyTree:
        """One lane's observation, as of the last `init`. Call that first if it needs parameters."""
        if self._seen_spec is None:
            try:
                jax.eval_shape(lambda: self.init(jax.random.key(0)))
            except (AttributeError, TypeError) as error:
                fix = "If the environment needs parameters, call init(key, env_params) first."
                raise TypeError(mistake("observation_spec", "shapes", repr(error), fix)) from error
        return _true_spec(self._seen_spec, self._env.observation_spec)

    def init(self, key: jax.Array, env_params: PyTree = None) -> CollectorState:
        return self._start(key, env_params, self.num_envs)

    def collect(
        self, state: CollectorState, policy: Policy, policy_state: Tree, num_steps: int
    ) -> tuple[CollectorState, Tree, Steps]:
        check_shape(state._elapsed, "state", (self.num_envs,), "this collector's lanes")
        carried = Carried(policy_state)
        collect = self._programs(state, policy, policy_state).collect
        state, changed, steps = collect(state, carried.plain, static_int(num_steps, "num_steps", 1))
        carried.update(changed)
        return state, carried.hand_back(), steps

    def evaluate(
        self,
        key: jax.Array,
        policy: Policy,
        policy_state: PyTree,
        *,
        max_steps: int,
        episodes_per_lane: int = 1,
        num_envs: int | None = None,
        env_params: PyTree = None,
    ) -> Evaluation:
        max_steps, episodes = evaluation.checked_limits(max_steps, episodes_per_lane)
        lanes = self.num_envs if num_envs is None else static_int(num_envs, "num_envs", 1)
        state = self._start(key, env_params, lanes)
        evaluate = self._programs(state, policy, policy_state).evaluate
        result = evaluate(state, split(policy_state)[0], episodes, max_steps)
        evaluation.warn_of_unfinished(result, max_steps)
        return result

    def record(
        self,
        key: jax.Array,
        policy: Policy,
        policy_state: PyTree,
        view: Callable[[Any], PyTree],
        *,
        max_steps: int,
        env_params: PyTree = None,
    ) -> Steps:
        if not callable(view):
            raise TypeError(mistake("view", "a function of one lane's state", type(view).__name__))
        max_steps, state = static_int(max_steps, "max_steps", 1), self.init(key, env_params)
        record = self._programs(state, policy, policy_state).views.of(view, state)
        return record(state, split(policy_state)[0], max_steps)

    def steps_spec(self, state: CollectorState, policy: Policy, policy_state: PyTree) -> Steps:
        return jax.eval_shape(lambda s, p: self.collect(s, policy, p, 1)[2], state, policy_state)

    def _start(self, key: jax.Array, env_params: PyTree, lanes: int) -> CollectorState:
        if env_params is None:  # A copy, since the state may be donated.
            env_params = jax.tree.map(_copy, self._env.params)
        state = self._loops(key)(lanes).start(as_key(key, "key"), env_params)
        self._seen_spec = jax.tree.map(
            lambda x: specs.TensorSpec(x.shape[1:], x.dtype), state.timestep.observation
        )
        return state.replace(env_params=env_params)

    def _programs(self, state: CollectorState, policy: Policy, policy_state: PyTree) -> "_Played":
        loops = self._loops(state.key)(len(state._elapsed))
        return loops.policies.of(policy, (state.key, policy_state))

    @cached_property
    def _loops(self) -> "Callable[[PyTree], Callable[[int], _Loops]]":
        """For the environment's code as it now is, the compiled loops for each number of lanes."""
        env, options = self._env, self._options

        def build(watched: Watched) -> Callable[[int], _Loops]:
            return lru_cache(8)(lambda lanes: _Loops(BatchedEnv(env, lanes, *options, watched)))

        functions = dict(reset=env.reset, step=env.step, restart=env.restart, info_fn=options[2])
        fix = "Keep what changes in env_params."
        programs = Programs(build, "the environment", fix, attributes=_ADAPTERS_READ)
        return partial(programs.of, functions)

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name not in self._made_anew}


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
        self.views = Programs(partial(compiled, compiled_loop.record), "view", fix)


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
