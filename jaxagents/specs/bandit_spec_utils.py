"""Observations for contextual bandits, with features for each arm.

`examples/bandit.py` builds a bandit from these.
"""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxagents._core.errors import mistake, static_int
from jaxagents._core.types import Tree
from jaxagents.specs.classes import BoundedTensorSpec, Spec, TensorSpec

__all__ = [
    "CONSTRAINTS_SPEC_KEY",
    "GLOBAL_FEATURE_KEY",
    "NUM_ACTIONS_FEATURE_KEY",
    "PER_ARM_FEATURE_KEY",
    "REWARD_SPEC_KEY",
    "create_per_arm_observation_spec",
    "drop_arm_observation",
    "get_context_dims_from_spec",
]

GLOBAL_FEATURE_KEY = "global"
"""The key of an observation's features that all arms share."""
PER_ARM_FEATURE_KEY = "per_arm"
"""The key of an observation's features for each arm."""
NUM_ACTIONS_FEATURE_KEY = "num_actions"
"""The key of an observation's number of real arms."""
REWARD_SPEC_KEY = "reward"
"""The key of the reward, in a dict that also has constraints."""
CONSTRAINTS_SPEC_KEY = "constraint"
"""The key of the constraints, in that dict."""


def create_per_arm_observation_spec(
    global_dim: int,
    per_arm_dim: int,
    max_num_actions: int | None = None,
    add_num_actions_feature: bool = False,
) -> dict[str, TensorSpec]:
    """The spec of a context: features that all arms share, and a row of features for each arm.

    Args:
        global_dim: How many features the arms share.
        per_arm_dim: How many features each arm has.
        max_num_actions: The most arms. By default it is an unknown dimension.
        add_num_actions_feature: Adds how many of the rows are real, from 1 to `max_num_actions`.

    Returns:
        A dict of tensor specs under `"global"`, `"per_arm"` and, if asked for, `"num_actions"`.

    Examples:
        >>> from jaxagents.specs import bandit_spec_utils
        >>> spec = bandit_spec_utils.create_per_arm_observation_spec(6, 4, max_num_actions=9)
        >>> spec["global"].shape, spec["per_arm"].shape
        ((6,), (9, 4))
    """
    arms = None if max_num_actions is None else static_int(max_num_actions, "max_num_actions")
    spec = {
        GLOBAL_FEATURE_KEY: TensorSpec((static_int(global_dim, "global_dim"),)),
        PER_ARM_FEATURE_KEY: TensorSpec((arms, static_int(per_arm_dim, "per_arm_dim"))),
    }
    if add_num_actions_feature:
        if not arms:
            fix = "It is the upper bound of the num_actions feature."
            raise ValueError(mistake("max_num_actions", "at least 1", arms, fix))
        spec[NUM_ACTIONS_FEATURE_KEY] = BoundedTensorSpec((), np.int32, 1, arms)
    return spec


def get_context_dims_from_spec(
    context_spec: Spec | Mapping[str, Spec], accepts_per_arm_features: bool
) -> tuple[Any, Any]:
    """How many features a context has.

    Args:
        context_spec: A dict from `create_per_arm_observation_spec`, or one spec.
        accepts_per_arm_features: Whether it is the dict.

    Returns:
        `(global_dim, per_arm_dim)`. One spec gives its first dimension, or 1 for a scalar, and 0.
    """
    if not accepts_per_arm_features:
        if not isinstance(context_spec, Spec):
            fix = "For a dict of per-arm specs, pass accepts_per_arm_features=True."
            raise TypeError(mistake("context_spec", "one spec", type(context_spec).__name__, fix))
        return context_spec.shape[0] if context_spec.shape else 1, 0
    dims = []
    for key, axis in (GLOBAL_FEATURE_KEY, 0), (PER_ARM_FEATURE_KEY, 1):
        shape = _entry(context_spec, key, "context_spec").shape
        if len(shape) <= axis:
            raise ValueError(mistake(f"context_spec[{key!r}]", f"{axis + 1} dimensions", shape))
        dims.append(shape[axis])
    return dims[0], dims[1]


def drop_arm_observation(trajectory: Tree) -> Tree:
    """A deep copy without the per-arm features, in `observation` and in any `next_observation`.

    Args:
        trajectory: `Steps`, or anything else whose `observation` is a dict with `"per_arm"`.
    """
    result: Any = copy.deepcopy(trajectory)
    _entry(result.observation, PER_ARM_FEATURE_KEY, "trajectory.observation")
    del result.observation[PER_ARM_FEATURE_KEY]
    if isinstance(getattr(result, "next_observation", None), dict):
        result.next_observation.pop(PER_ARM_FEATURE_KEY, None)
    return result


def _entry(nest: Any, key: str, name: str) -> Any:
    fix = "See create_per_arm_observation_spec."
    if not isinstance(nest, Mapping):
        raise TypeError(mistake(name, "a dict of features", type(nest).__name__, fix))
    if key not in nest:
        raise KeyError(mistake(name, f"the key {key!r}", list(nest), fix))
    return nest[key]
