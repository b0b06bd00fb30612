"""The data path of reinforcement learning in JAX: `import jaxagents as ja`."""

from jaxagents import data, envs, networks, specs, utils
from jaxagents.compiling.decorator import function_in_tf1
from jaxagents.data import (
    ArrayDataset,
    HostReplay,
    ReplayBuffer,
    dataset_iterator,
    get_next,
    has_next,
    minibatches,
)
from jaxagents.history import (
    EpisodeTracker,
    FeatureUnavailableError,
    Lanes,
    PackedHistoryFeatures,
    PackedHistoryFeaturesView,
    ReturnScaler,
    RunningMoments,
    Steps,
    masked_mean,
    n_step_transition,
    pack_history,
    sample_windows,
    standardize,
    to_lanes,
)
from jaxagents.networks import (
    ActionHead,
    BatchSquash,
    FrameStack,
    attention_mask,
    flatten_batch,
    successor_values,
    unflatten_batch,
    unroll,
    unroll_packed,
    unroll_successors,
)
from jaxagents.stored import pickles as _pickles
from jaxagents.stored.checkpoints import restore
from jaxagents.targets import (
    discounted_returns,
    gae,
    lambda_returns,
    n_step_returns,
    retrace,
    vtrace,
)

__version__ = "0.2.0"
__all__ = [
    "ActionHead",
    "ArrayDataset",
    "BatchSquash",
    "EpisodeTracker",
    "FeatureUnavailableError",
    "FrameStack",
    "HostReplay",
    "Lanes",
    "PackedHistoryFeatures",
    "PackedHistoryFeaturesView",
    "ReplayBuffer",
    "ReturnScaler",
    "RunningMoments",
    "Steps",
    "attention_mask",
    "data",
    "dataset_iterator",
    "discounted_returns",
    "envs",
    "flatten_batch",
    "function_in_tf1",
    "gae",
    "get_next",
    "has_next",
    "lambda_returns",
    "masked_mean",
    "minibatches",
    "n_step_returns",
    "n_step_transition",
    "networks",
    "pack_history",
    "restore",
    "retrace",
    "sample_windows",
    "specs",
    "standardize",
    "successor_values",
    "to_lanes",
    "unflatten_batch",
    "unroll",
    "unroll_packed",
    "unroll_successors",
    "utils",
    "vtrace",
]

_pickles.install()
