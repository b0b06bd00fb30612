"""The policy's side of collection, which every collector shares."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents._core.arrays import as_arrays
from jaxagents._core.checks import check_leading
from jaxagents._core.errors import mistake
from jaxagents._core.masking import mask
from jaxagents._core.pytrees import pytree
from jaxagents._core.types import PyTree, Tree
from jaxagents.compiling.programs import Compiled, Programs, Source
from jaxagents.envs.policy_state import merge, split
from jaxagents.specs.nests import beside


@pytree
@dataclasses.dataclass(frozen=True)
class TimeStep:
    """What a policy sees, for all lanes at once.

    Attributes:
        observation: What to act on.
        is_first: An episode starts here, so reset any memory.
        valid: False on auto-reset filler, where the action is ignored.
        previous_action, previous_reward, info: From the step before; zero where `is_first`.
    """

    observation: PyTree
    is_first: jax.Array
    valid: jax.Array
    previous_action: PyTree
    previous_reward: jax.Array
    info: PyTree

    replace = dataclasses.replace


Policy = Callable[[Tree, TimeStep, jax.Array], tuple[Tree, PyTree, PyTree]]


def first_timestep(observation: PyTree, action: PyTree, reward: Any, info: PyTree) -> TimeStep:
    """The start of every lane. The last three arguments give shapes and dtypes alone."""
    before = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), (action, reward, info))
    return TimeStep(observation, jnp.ones(len(reward), bool), jnp.ones(len(reward), bool), *before)


def next_timestep(observation: PyTree, is_first: Any, valid: Any, *before: PyTree) -> TimeStep:
    """`before` is the last step's action, reward and info."""
    return TimeStep(observation, is_first, valid, *mask(~is_first, before))


def policy_programs(build: Callable[[Source], Compiled]) -> Programs[Compiled]:
    """A collector's cache of compiled policies."""
    return Programs(build, "policy", "Keep what changes in policy_state.", warn_if_new=True)


def act(
    source: Source, policy_state: PyTree, timestep: TimeStep, key: jax.Array, action_spec: PyTree
) -> tuple[PyTree, PyTree, PyTree]:
    """Calls the policy on a state that was `split`, and checks what it gives."""
    policy_state, given = merge(policy_state)
    with source.tracing() as policy:
        _check_policy(policy, source)
        result = policy(policy_state, timestep, key)
    if not isinstance(result, tuple) or len(result) != 3:
        found = f"{len(result)} values" if isinstance(result, tuple) else type(result).__name__
        fix = "Return None for a state or extras that it doesn't have."
        raise TypeError(mistake("policy", "(policy_state, action, extras)", found, fix))
    policy_state, action, extras = result
    extras = as_arrays(extras, "extras")
    check_leading(extras, "extras", timestep.valid.shape, "the lanes")
    leaves = [
        _action_leaf(path, spec, leaf, len(timestep.valid))
        for path, spec, leaf in beside(action_spec, as_arrays(action, "action"), "action")
    ]
    return (
        split(policy_state, given)[0],
        jax.tree.unflatten(jax.tree.structure(timestep.previous_action), leaves),
        extras,
    )


def _check_policy(policy: Any, source: Source) -> None:
    if not callable(policy):
        raise TypeError(mistake("policy", "a function", type(policy).__name__))
    if source.constants and (paths := source.constants.held_variables):
        fix = "Pass the module as policy_state, to a function or a static method."
        found = f"one that is bound to {paths[0]}"
        raise TypeError(mistake("policy", "NNX objects to be passed in", found, fix))


def _action_leaf(path: str, spec: Any, leaf: Any, lanes: int) -> jax.Array:
    leaf = jnp.asarray(leaf)
    shape, dtype = (lanes, *spec.shape), np.dtype(jax.dtypes.canonicalize_dtype(spec.dtype))
    # Under x64, JAX's defaults are 64 bits wide whatever the environment asks for.
    only_width = leaf.dtype.kind == dtype.kind and min(leaf.dtype.itemsize, dtype.itemsize) >= 4
    if leaf.shape != shape or not (leaf.dtype == dtype or only_width):
        expected, found = f"{dtype}{list(shape)}", f"{leaf.dtype}{list(leaf.shape)}"
        fix = "Give one action a lane, as collector.action_spec describes it."
        raise ValueError(mistake(path, expected, found, fix))
    return jnp.asarray(leaf, dtype)
