"""`Collector`: steps from any JAX environment."""

import dataclasses
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, get_args

import jax
from jax.dtypes import canonicalize_dtype

from jaxagents import specs
from jaxagents._core.checks import check_shape
from jaxagents._core.errors import mistake, static_int
from jaxagents._core.keys import as_key
from jaxagents._core.types import PyTree, Tree
from jaxagents.compiling.programs import Programs, Source
from jaxagents.envs import compiled_loop, evaluation
from jaxagents.envs.base import CollectorState
from jaxagents.envs.batched import BatchedEnv
from jaxagents.envs.evaluation import Evaluation
from jaxagents.envs.policy import Policy, policy_programs
from jaxagents.envs.policy_state import Carried, split
from jaxagents.envs.resets import Resets
from jaxagents.history import Steps


class Collector:
    """Runs `num_envs` lanes of a JAX environment, and resets each when its episode ends.

    Args:
        reset: `reset(key, params) -> (env_state, observation)`, for one lane.
        step: `step(key, env_state, action, params) -> (env_state, observation, reward, terminated,
            truncated, info)`, for one lane. It never resets.
        num_envs: How many lanes.
        action_spec: One lane's action.
        max_episode_steps: Truncates an episode at this many steps.
        info_fn: Picks what to keep of one lane's `info`; by default nothing.
        resets: `"eager"` resets every lane at every step and selects. `"lazy"` resets only the
            lanes that ended, for costly resets. `"auto"` picks. All give the same steps.
        env_params_axes: Which parts of `env_params` have an axis of lanes, as in `jax.vmap`.
    """

    num_envs: int
    action_spec: PyTree
    agents: tuple[str, ...] = ()  # The names of a reward's entries, where a suite has them.
    # What a suite's adapter may know of its environment.
    _default_params: PyTree = None
    _declared_spec: PyTree = None
    _final_observation: Callable[[Any], PyTree] | None = None

    def __init__(
        self,
        reset: Callable[[jax.Array, Any], tuple[Any, Any]],
        step: Callable[[jax.Array, Any, Any, Any], tuple[Any, Any, Any, Any, Any, Any]],
        num_envs: int,
        *,
        action_spec: PyTree,
        max_episode_steps: int | None = None,
        info_fn: Callable[[Any], PyTree] | None = None,
        resets: Resets = "eager",
        env_params_axes: PyTree = None,
    ) -> None:
        if resets not in get_args(Resets):
            raise ValueError(mistake("resets", f"one of {get_args(Resets)}", repr(resets)))
        if max_episode_steps is not None:
            max_episode_steps = static_int(max_episode_steps, "max_episode_steps", 1)
        self.num_envs = static_int(num_envs, "num_envs", 1)
        self.action_spec = specs.from_spec(action_spec)
        options = (max_episode_steps, info_fn, resets, env_params_axes, self._final_observation)
        self._env = BatchedEnv(reset, step, self.num_envs, *options)
        self._seen_spec: PyTree = None

    @property
    def observation_spec(self) -> PyTree:
        """One lane's observation, as of the last `init`. Call that first if it needs parameters."""
        if self._seen_spec is None:
            try:
                jax.eval_shape(lambda: self.init(jax.random.key(0)))
            except (AttributeError, TypeError) as error:
                fix = "If the environment needs parameters, call init(key, env_params) first."
                raise TypeError(mistake("observation_spec", "shapes", repr(error), fix)) from error
        return _true_spec(self._seen_spec, self._declared_spec)

    def init(self, key: jax.Array, env_params: PyTree = None) -> CollectorState:
        """Starts an episode in every lane."""
        if env_params is None:  # A copy, since the state may be donated.
            env_params = jax.tree.map(_copy, self._default_params)
        state = self._loops(key).start(as_key(key, "key"), env_params)
        self._seen_spec = jax.tree.map(
            lambda x: specs.TensorSpec(x.shape[1:], x.dtype), state.timestep.observation
        )
        return state.replace(env_params=env_params)

    def collect(
        self, state: CollectorState, policy: Policy, policy_state: Tree, num_steps: int
    ) -> tuple[CollectorState, Tree, Steps]:
        """Takes `num_steps` in every lane: `(state, policy_state, steps)`, `[num_steps, num_envs]`.

        `policy(policy_state, timestep, key) -> (policy_state, action, extras)` sees all lanes.
        It is compiled, and compiled again if a value that it names changes, so keep what changes
        often in `policy_state`. NNX objects there are updated in place.
        """
        check_shape(state._elapsed, "state", (self.num_envs,), "this collector's lanes")
        carried = Carried(policy_state)
        collect, _ = self._loops(state).policies.of(policy, (state, policy_state))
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
        env_params: PyTree = None,
    ) -> Evaluation:
        """Plays each lane's first episodes to their ends, so that short ones are not favoured.

        It stores no rollout, stops when all are done, and has no gradient. An episode that is
        still going after a lane's `max_steps` steps in all is not `valid`, and gets a warning.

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
        max_steps, episodes = evaluation.checked_limits(max_steps, episodes_per_lane)
        state = self.init(key, env_params)
        _, evaluate = self._loops(state).policies.of(policy, (state, policy_state))
        result = evaluate(state, split(policy_state)[0], episodes, max_steps)
        evaluation.warn_if_cut(result, max_steps)
        return result

    def steps_spec(self, state: CollectorState, policy: Policy, policy_state: PyTree) -> Steps:
        """What `collect` would give for one step, as `[1, num_envs]` `ShapeDtypeStruct`s."""
        return jax.eval_shape(lambda s, p: self.collect(s, policy, p, 1)[2], state, policy_state)

    @cached_property
    def _loops(self) -> "Callable[[PyTree], _Loops]":
        """Gives the compiled loops to call with some arguments."""
        functions = {name: getattr(self._env, name) for name in ("reset", "step", "info_fn")}
        build = partial(_Loops, self._env, self.action_spec)
        programs = Programs(build, "the environment", "Keep what changes in env_params.")
        return partial(programs.of, functions)

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name != "_loops"}


class _Loops:
    """An environment's compiled start, and its compiled `(collect, evaluate)` for each policy."""

    def __init__(self, env: BatchedEnv, action_spec: PyTree, source: Source) -> None:
        def traced(name: str) -> Callable[..., Any]:
            def call(*args: Any) -> Any:
                with source.tracing() as functions:
                    return functions[name](*args)

            # Lazy resets trace it several times, which `jit` remembers.
            return call if env.resets == "eager" else jax.jit(call)

        fixed = dataclasses.replace(env, reset=traced("reset"), step=traced("step")), action_spec
        self.start = jax.jit(partial(compiled_loop.start, *fixed))
        self.policies = policy_programs(
            lambda policy: [
                jax.jit(partial(loop, *fixed, policy), static_argnums=2)
                for loop in (compiled_loop.collect, compiled_loop.evaluate)
            ]
        )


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
