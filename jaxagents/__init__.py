"""The data path of reinforcement learning in JAX: `import jaxagents as ja`."""

from jaxagents import specs
from jaxagents.history import (
    FeatureUnavailableError,
    PackedHistoryFeatures,
    PackedHistoryFeaturesView,
    Steps,
    pack_history,
)
from jaxagents.networks import BatchSquash, flatten_batch, unflatten_batch
from jaxagents.targets import discounted_returns
