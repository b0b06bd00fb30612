"""The data path of reinforcement learning in JAX: `import jaxagents as ja`."""

from jaxagents import data, envs, networks, specs, utils
from jaxagents.data import ArrayDataset, dataset_iterator, get_next, has_next, minibatches
from jaxagents.data._replay import ReplayBuffer
from jaxagents.history import (
    EpisodeTracker,
    FeatureUnavailableError,
    PackedHistoryFeatures,
    PackedHistoryFeaturesView,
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
    BatchSquash,
    flatten_batch,
    unflatten_batch,
    unroll,
    unroll_packed,
    unroll_successors,
)
from jaxagents.targets import (
    discounted_returns,
    gae,
    lambda_returns,
    n_step_returns,
    retrace,
    vtrace,
)
from jaxagents.utils.common import function_in_tf1
