"""The policy's side of collection, which every collector shares."""

import dataclasses
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax.errors import TraceContextError

from jaxagents._core.arrays import as_arrays
from jaxagents._core.checks import check_leading
from jaxagents._core.errors import mistake
from jaxagents._core.pytrees import pytree
from jaxagents._core.types import PyTree, Tree
from jaxagents.compiling.programs import Compiled, Programs, Watched
from jaxagents.envs.policy_state import merge, split
from jaxagents.specs.nests import beside


@pytree
@dataclasses.dataclass(frozen=True)
class TimeStep:
    """What a policy sees. Its arrays lead with `[num_envs]`.

    Attributes:
        observation: What to act on.
        is_first: An episode starts here, so reset any memory.
        valid: False on filler, the row in which some vectors reset and ignore the action.
        previous_action: That of the step before; zero where `is_first`.
        previous_reward: That of the step before; zero where `is_first`.
        info: What `info_fn` kept of the step before; zero where `is_first`.
        env_state: The lanes' states, for search or a privileged critic. It is None on the host,
            and in any timestep that is stored.
        replace: `replace(**fields)` gives a changed copy, such as to hand to a policy that yours
            wraps.
    """

    observation: PyTree
    is_first: jax.Array
    valid: jax.Array
    previous_action: PyTree
    previous_reward: jax.Array
    info: PyTree

    env_state = cast(PyTree, None)
    replace = dataclasses.replace


@pytree
@dataclasses.dataclass(frozen=True)
class _OpenTimeStep(TimeStep):
    """The one that a policy is given, where `env_state` is a field too."""

    env_state: PyTree = None


def with_env_state(timestep: TimeStep, env_state: PyTree) -> TimeStep:
    return _OpenTimeStep(**vars(timestep), env_state=env_state)


def _stored(tree: PyTree) -> PyTree:
    """`tree`, with no `env_state` in any timestep that the policy has put there."""

    def is_open(x: Any) -> bool:
        return isinstance(x, _OpenTimeStep)

    def close(x: Any) -> Any:
        own = (getattr(x, field.name) for field in dataclasses.fields(TimeStep))
        return TimeStep(*own) if is_open(x) else x

    return jax.tree.map(close, tree, is_leaf=is_open)


Policy = Callable[[Tree, TimeStep, jax.Array], tuple[Tree, PyTree, PyTree]]
"""The type of `policy(policy_state, timestep, key) -> (policy_state, action, extras)`.

A policy sees all lanes at once, with one key for them all. `Policy[State]` names its state's type.

- `policy_state` holds its weights and memory, and keeps its structure, shapes and dtypes.
- `action` is nested like the collector's `action_spec`, and leads with `[num_envs]`. One of the
  wrong shape or dtype is refused. One out of bounds is passed on.
- `extras` is None, or any pytree that leads with `[num_envs]`. It is kept as `Steps.extras`.
"""


def first_timestep(observation: PyTree, action: PyTree, reward: Any, info: PyTree) -> TimeStep:
    """The start of every lane. The last three arguments give shapes and dtypes alone."""
    before = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), (action, reward, info))
    return TimeStep(observation, jnp.ones(len(reward), bool), jnp.ones(len(reward), bool), *before)


def policy_programs(build: Callable[[Watched], Compiled]) -> Programs[Compiled]:
    """A collector's cache of compiled policies."""
    return Programs(build, "policy", "Keep what changes in policy_state.", warn_if_new=True)


def act(
    watched: Watched, policy_state: PyTree, timestep: TimeStep, key: jax.Array, action_spec: PyTree
) -> tuple[PyTree, PyTree, PyTree]:
    """Calls the policy on a state that was `split`, and checks what it gives."""
    policy_state, given = merge(policy_state)
    with watched.tracing(policy_state) as policy:
        _check_policy(policy, watched)
        try:
            result = policy(policy_state, timestep, key)
        except TraceContextError as error:
            found, fix = "one that it names", "Pass the module as the policy's state."
            due = "the NNX objects that it changes, as dropout does, to be passed in"
            raise TypeError(mistake("policy", due, found, fix)) from error
    if not isinstance(result, tuple) or len(result) != 3:
        found = f"{len(result)} values" if isinstance(result, tuple) else type(result).__name__
        fix = "Return None for a state or extras that it doesn't have."
        raise TypeError(mistake("policy", "(policy_state, action, extras)", found, fix))
    policy_state, action, extras = result
    extras = as_arrays(_stored(extras), "extras")
    check_leading(extras, "extras", timestep.valid.shape, "the lanes")
    leaves = [
        _action_leaf(path, spec, leaf, len(timestep.valid))
        for path, spec, leaf in beside(action_spec, as_arrays(action, "action"), "action")
    ]
    action = jax.tree.unflatten(jax.tree.structure(timestep.previous_action), leaves)
    return _stored(split(policy_state, given)[0]), action, extras


def _check_policy(policy: Any, watched: Watched) -> None:
    if not callable(policy):
        raise TypeError(mistake("policy", "a function", type(policy).__name__))
    if watched.snapshot and (paths := watched.snapshot.held_variables):
        fix = "Pass the module as policy_state, to a function or a static method."
        found = f"one that is bound to {paths[0]}"
        raise TypeError(mistake("policy", "NNX objects to be passed in", found, fix))


def _action_leaf(path: str, spec: Any, leaf: Any, lanes: int) -> jax.Array:
    leaf = jnp.asarray(leaf)
    shape, dtype = (lanes, *spec.shape), np.dtype(jax.dtypes.canonicalize_dtype(spec.dtype))
    # JAX's default dtypes are signed, and 64 bits wide under x64, whatever a suite asks for.
    same_kind = leaf.dtype.kind in (dtype.kind, dtype.kind.replace("u", "i"))
    is_default = same_kind and min(leaf.dtype.itemsize, dtype.itemsize) >= 4
    if leaf.shape != shape or not (leaf.dtype == dtype or is_default):
        expected, found = f"{dtype}{list(shape)}", f"{leaf.dtype}{list(leaf.shape)}"
        fix = "Give one action a lane, as collector.action_spec describes it."
        raise ValueError(mistake(path, expected, found, fix))
    return jnp.asarray(leaf, dtype)
