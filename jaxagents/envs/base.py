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
    """Where every lane stands. `state.replace(env_params=...)` compiles nothing anew.

    On the host, `env_state` and `env_params` are None.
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
    """The type of what `make_collector` gives: a `Collector`, or one on the host.

    Attributes:
        num_envs: How many lanes.
        action_spec: One lane's action.
        agents: The names of a reward's entries, where there are several agents.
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
        """One lane's observation."""

    def init(self, key: jax.Array, env_params: PyTree = None) -> CollectorState:
        """Starts an episode in every lane. A host environment is seeded from `key`."""
        return self._start(as_key(key, "key"), env_params, self.num_envs)

    def collect(
        self, state: CollectorState, policy: Policy, policy_state: Tree, num_steps: int
    ) -> tuple[CollectorState, Tree, Steps]:
        """Takes `num_steps` in every lane: `(state, policy_state, steps)`, `[num_steps, num_envs]`.

        `policy(policy_state, timestep, key) -> (policy_state, action, extras)` sees all lanes.
        It is compiled, and compiled again if a value that it names changes, so keep what changes
        often in `policy_state`. NNX objects there are updated in place.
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
        """Plays each lane's first episodes to their ends, so that short ones are not favoured.

        It stores no rollout, stops when all are done, and has no gradient. An episode that is
        still going after a lane's `max_steps` steps in all is not `valid`, and gets a warning.
        `num_envs` is another number of lanes, for a JAX environment. A host environment is reset,
        so give it a collector of its own.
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
        """Each lane's first episode, as `[max_steps, num_envs]` steps that are invalid after it.

        Their `observation` and `next_observation` are `view(env_state)`, for one lane, before and
        after each step. On the host, `view` is given one environment of a list.
        """
        if not callable(view):
            raise TypeError(mistake("view", "a function of one lane's state", type(view).__name__))
        max_steps = static_int(max_steps, "max_steps", 1)
        start = partial(self.init, key, env_params)
        return self._record(start, policy, Carried(policy_state), view, max_steps)

    def steps_spec(self, state: CollectorState, policy: Policy, policy_state: PyTree) -> Steps:
        """What `collect` would give for one step, as `[1, num_envs]` `ShapeDtypeStruct`s."""

        def one_step(state: CollectorState, plain: PyTree) -> Steps:
            return self.collect(state, policy, merge(plain)[0], 1)[2]

        return jax.eval_shape(one_step, state, split(policy_state)[0])

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name not in self._made_anew}
