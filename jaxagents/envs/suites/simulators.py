"""Simulators that batch themselves, as Isaac Lab, ManiSkill and mjlab do.

Anything with `num_envs`, a `single_observation_space` and a `single_action_space` is a vector,
whatever its class. Unless it declares another mode, it is taken to reset in the same step. If it
gives PyTorch tensors, its actions are tensors on the same device.

The simulators themselves have not been run. The tests use stand-ins that follow their source.
"""

from typing import Any

import jax

from jaxagents import specs
from jaxagents._core.types import PyTree
from jaxagents.envs.host.env import all_layers
from jaxagents.envs.suites.common import is_a
from jaxagents.specs.conversions import map_space

DECLARED = ("num_envs", "single_observation_space", "single_action_space")


def declared(env: Any, name: str) -> Any:
    """The attribute of the outermost layer that has it, or None. Wrappers may forward none."""
    return next((getattr(x, name) for x in all_layers(env) if hasattr(x, name)), None)


def is_vector(env: Any) -> bool:
    if is_a(env, "gymnasium", "VectorEnv"):
        return True
    if not hasattr(env, "step") or is_a(env, "gym", "VectorEnv"):
        return False
    lanes, single, action = (declared(env, name) for name in DECLARED)
    # A wrapper may show a simulator's only lane as a single environment.
    is_unbatched = lanes == 1 and declared(env, "observation_space") == single
    return not (lanes is None or single is None or action is None or is_unbatched)


def resets_by_ids(env: Any) -> bool:
    """mjlab gives a final observation only with this setting, and is then reset by `env_ids`."""
    return getattr(declared(env, "cfg"), "auto_reset", None) is False


def spec_of(space: Any) -> PyTree:
    if not is_a(space, "mjlab", "Space"):
        return specs.from_gymnasium(space)
    return map_space(lambda _, x: specs.BoundedTensorSpec(x.shape, x.dtype, x.low, x.high), space)


def tensor_in(observation: PyTree) -> Any:
    """An empty tensor on the device of the observation's, or None if it has none."""
    tensors = (x for x in jax.tree.leaves(observation) if is_a(x, "torch", "Tensor"))
    return next((x.new_empty(0) for x in tensors), None)


def as_tensors(tree: PyTree, like: Any) -> PyTree:
    import torch

    return jax.tree.map(lambda x: torch.as_tensor(x, device=like.device), tree)
