"""Fitting batches of steps to networks."""

from jaxagents.networks.attention import attention_mask
from jaxagents.networks.frames import FrameStack
from jaxagents.networks.heads import ActionHead, Choice
from jaxagents.networks.recurrent import unroll, unroll_packed, unroll_successors
from jaxagents.networks.successors import successor_values
from jaxagents.networks.utils import BatchSquash, flatten_batch, unflatten_batch

__all__ = [
    "ActionHead",
    "BatchSquash",
    "Choice",
    "FrameStack",
    "attention_mask",
    "flatten_batch",
    "successor_values",
    "unflatten_batch",
    "unroll",
    "unroll_packed",
    "unroll_successors",
]
