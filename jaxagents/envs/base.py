"""What every collector has, whether its environment is written in JAX or runs on the host."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, Self

import jax
import numpy as np
from flax import serialization

from jaxagents._core.draws import as_key
from jaxagents._core.errors import is_traced, mistake, static_int, warn
from jaxagents._core.pytrees import pytree
from jaxagents._core.types import PyTree, Tree
from jaxagents.envs.evaluation import MOST_STEPS, Evaluation
from jaxagents.envs.policy import Policy, TimeStep
from jaxagents.envs.policy_state import Carried, merge, split
from jaxagents.history import Steps


@pytree
@dataclasses.dataclass(frozen=True)
class CollectorState:
    """Where every lane stands, between two calls of `collect`.

    It is a pytree, to carry through a loop or to checkpoint. A host environment keeps its own
    state, which is in no checkpoint. So there each `CollectorState` serves once, and after a
    restore you call `init`.

    Attributes:
        env_state: The lanes' states, `[num_envs, ...]`. None on the host.
        env_params: What `reset` and `step` are given as their `params`. None on the host.
        timestep: What the policy will see next.
        key: Each step's keys come from this and the step's number, so it never changes.
        replace: `replace(**fields)` gives a changed copy. New `env_params` apply from the next
            step, even in mid-episode, and compile nothing if their shapes and dtypes stay.
    """

    env_state: PyTree
    env_params: PyTree
    timestep: TimeStep
    key: jax.Array
    _count: Any  # Steps taken, which picks each step's keys.
    _elapsed: Any  # Steps in each lane's episode.

    replace = dataclasses.replace

    _child_names: ClassVar[Any] = "env_state", "env_params", "timestep", "key", "_count", "_elapsed"

    # Orbax refuses arrays of size 0, which physics engines have, so those are no leaves here.
    def _flatten(self) -> tuple[list[Any], None]:
        env_state = _hide_empty(self.env_state, getattr(self._elapsed, "shape", None) or ())
        env_params = _hide_empty(self.env_params, ())
        return [env_state, env_params, self.timestep, self.key, self._count, self._elapsed], None

    @classmethod
    def _unflatten(cls, _: None, children: Sequence[Any]) -> Self:
        env_state, env_params, *rest = children
        if isinstance(lanes := getattr(rest[-1], "shape", None), tuple):  # Arrays, not vmap axes.
            env_state, env_params = _show_empty(env_state, lanes), _show_empty(env_params, ())
        return cls(env_state, env_params, *rest)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _HiddenLeaf:
    """Stands for an array of size 0. Its `shape` leaves out the lanes, which `vmap` may change."""

    shape: tuple[int, ...]
    dtype: Any
    has_lanes: bool = dataclasses.field(compare=False)


serialization.register_serialization_state(_HiddenLeaf, lambda _: {}, lambda empty, _: empty)


def _hide_empty(tree: PyTree, lanes: tuple[int, ...]) -> PyTree:
    def is_empty(x: Any) -> bool:
        return 0 in (getattr(x, "shape", None) or ()) and hasattr(x, "dtype")

    def hide(x: Any) -> _HiddenLeaf:
        has_lanes = x.shape[: len(lanes)] == lanes
        return _HiddenLeaf(x.shape[len(lanes) * has_lanes :], x.dtype, has_lanes)

    leaves, structure = jax.tree.flatten(tree)
    if not any(map(is_empty, leaves)):
        return tree
    return jax.tree.unflatten(structure, [hide(x) if is_empty(x) else x for x in leaves])


def _show_empty(tree: PyTree, lanes: tuple[int, ...]) -> PyTree:
    def is_hidden(x: Any) -> bool:
        return type(x) is _HiddenLeaf

    def show(x: _HiddenLeaf) -> np.ndarray:
        return np.zeros(lanes * x.has_lanes + x.shape, x.dtype)

    leaves, structure = jax.tree.flatten(tree, is_hidden)
    if not any(map(is_hidden, leaves)):
        return tree
    return jax.tree.unflatten(structure, [show(x) if is_hidden(x) else x for x in leaves])


class BaseCollector(abc.ABC):
    """Runs a policy in an environment's lanes. It is the type of whatever `make_collector` gives.

    A *lane* is one copy of the environment, in which episodes follow each other. With a JAX
    environment, every method works under `jit`, `vmap` and `scan`, and `collect` has a gradient.
    With one on the host, `init`, `evaluate` and `record` are host only.

    Attributes:
        num_envs: How many lanes.
        action_spec: One lane's action.
        agents: The name of each entry of the reward, where the environment has agents.
    """

    num_envs: int
    action_spec: PyTree
    agents: tuple[str, ...]
    _made_anew: tuple[str, ...] = ("_programs",)  # What a pickle leaves out.

    # Each kind of collector gives the loops behind the methods below, as methods of these names.
    _start: Callable[..., CollectorState]
    _collect: Callable[..., tuple[CollectorState, Steps]]
    _evaluate: Callable[..., Evaluation]
    _record: Callable[..., Steps]

    @property
    @abc.abstractmethod
    def observation_spec(self) -> PyTree:
        """One lane's observation, as a nest of specs."""

    def init(self, key: jax.Array, env_params: PyTree = None) -> CollectorState:
        """Starts an episode in every lane.

        Args:
            key: The source of all that the policy and the environment draw from here on. A host
                environment is seeded from it, if its suite has a way.
            env_params: A JAX environment's parameters; by default its own.

        Raises:
            TypeError: `reset` or `step` gives the wrong parts, or a host collector is traced.
            ValueError: The environment takes no `env_params`, or its results do not fit each other.
        """
        return self._start(as_key(key, "key"), env_params, self.num_envs)

    def collect(
        self, state: CollectorState, policy: Policy, policy_state: Tree, num_steps: int
    ) -> tuple[CollectorState, Tree, Steps]:
        """Takes steps in every lane, and restarts each lane whose episode ends.

        The steps do not depend on where calls end: two calls of 10 give those of one call of 20.

        The policy is compiled, and compiled again if a value that it names has changed, with one
        warning if that keeps happening. Compiled code would do these only once, so they are
        refused:

        - Changing a number or an array that the policy names. To count traces, use
          `chex.assert_max_traces`.
        - Drawing from a NumPy or Python generator, a space's `sample`, or a Python iterator.
        - Reading an NNX module that the policy is bound to, or changing one that it names. Pass
          `Agent.act` as the policy, and the agent as its state.

        Args:
            state: From `init`, or from the last call.
            policy: A `Policy`.
            policy_state: Any pytree. It may have functions among its leaves, as an Equinox model
                does. Its NNX objects are updated in place, and `nnx.jit` round the caller keeps
                those updates. An `nnx.State` is a plain value, and comes back as a new one.
            num_steps: How many steps to take in each lane. It is static.

        Returns:
            `(state, policy_state, steps)`. The steps are `[num_steps, num_envs]`, with the true
                final observations in `next_observation`, both end flags and `is_first`.

        Raises:
            TypeError: The policy gives other than three values, or does one of the things above.
            ValueError: An action has the wrong shape or dtype, `policy_state` changes its own, or
                a host collector is not given its latest state.
        """
        num_steps, carried = static_int(num_steps, "num_steps", 1), Carried(policy_state)
        state, steps = self._collect(state, policy, carried, num_steps)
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
        """Scores a policy on each lane's first episodes.

        They are played to their ends, so short ones are not favoured. It stores no rollout, stops
        when all have ended, and has no gradient. A host environment is reset, so give it a
        collector and an environment of its own.

        Args:
            key: As for `init`.
            policy: A `Policy`.
            policy_state: As for `collect`, but NNX objects are left as they are.
            max_steps: The most steps that a lane may take, over all its episodes. An episode that
                this cuts is not `valid`, and gets a warning outside `jit`.
            episodes_per_lane: How many episodes each lane plays.
            num_envs: Another number of lanes, for a JAX environment. Any carry in `policy_state`
                must have as many.
            env_params: As for `init`.

        Examples:
            >>> import jax
            >>> import jaxagents as ja
            >>> def step(key, day, wage, params):
            ...     return day + 1, day + 1, wage, day == 2, False, {}
            >>> job = ja.envs.Env(lambda key, params: (0, 0), step, ja.specs.TensorSpec(()))
            >>> def ask(wages, timestep, key):
            ...     return wages, wages, None
            >>> collector, wages = ja.envs.make_collector(job, 2), jax.numpy.array([1.0, 2.0])
            >>> collector.evaluate(jax.random.key(0), ask, wages, max_steps=10).returns.tolist()
            [[3.0, 6.0]]
        """
        max_steps = min(static_int(max_steps, "max_steps", 1, any_size=True), MOST_STEPS)
        episodes = static_int(episodes_per_lane, "episodes_per_lane", 1)
        lanes = self.num_envs if num_envs is None else static_int(num_envs, "num_envs", 1)
        state = self._start(as_key(key, "key"), env_params, lanes)
        try:
            result = self._evaluate(state, policy, Carried(policy_state), episodes, max_steps)
        except (TypeError, ValueError) as error:
            if lanes != self.num_envs:
                error.add_note(f"A carry in policy_state must now have num_envs={lanes} lanes.")
            raise
        if not is_traced(result) and (unfinished := int((~result.valid).sum())):
            found = f"{unfinished} of {result.valid.size} unfinished after max_steps={max_steps}"
            fix = "Raise it: leaving them out, with `valid`, favours short episodes."
            warn(mistake("evaluate", "every episode to end", found, fix))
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
        """Each lane's first episode, with views of its states in the place of observations.

        These are the episodes that `evaluate` plays with the same key. A host environment is reset.

        Args:
            key: As for `init`.
            policy: A `Policy`.
            policy_state: As for `collect`, but NNX objects are left as they are.
            view: From one lane's `env_state` to arrays, such as a picture. It is compiled. On the
                host it is not, and is given one environment as you passed it: for a video, make
                that with `render_mode="rgb_array"` and pass `lambda env: env.render()`.
            max_steps: How many rows to give. An episode that this cuts has no end flag.
            env_params: As for `init`.

        Returns:
            `[max_steps, num_envs]` steps, which are zero and invalid after an episode's end. Their
                `observation` and `next_observation` are the views before and after each step, so
                the final state is there.

        Raises:
            ValueError: A host environment is a vector, or resets by itself.
        """
        if not callable(view):
            raise TypeError(mistake("view", "a function of one lane's state", type(view).__name__))
        max_steps = static_int(max_steps, "max_steps", 1)
        start = partial(self.init, key, env_params)
        return self._record(start, policy, Carried(policy_state), view, max_steps)

    def steps_spec(self, state: CollectorState, policy: Policy, policy_state: PyTree) -> Steps:
        """The shapes and dtypes of what `collect` gives, for a replay's `init`. It takes no step.

        Args:
            state: As for `collect`.
            policy: A `Policy`.
            policy_state: As for `collect`.

        Returns:
            `[1, num_envs]` steps of `jax.ShapeDtypeStruct`s.
        """

        def one_step(state: CollectorState, plain: PyTree) -> Steps:
            return self.collect(state, policy, merge(plain)[0], 1)[2]

        return jax.eval_shape(one_step, state, split(policy_state)[0])

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name not in self._made_anew}
