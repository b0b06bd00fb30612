"""`Steps` and its rearrangements."""

from jaxagents.history.packed import (
    FeatureUnavailableError,
    PackedHistoryFeatures,
    PackedHistoryFeaturesView,
)
from jaxagents.history.packing import pack_history
from jaxagents.history.steps import Steps
from jaxagents.history.lanes import Lanes, to_lanes
from jaxagents.history.windows import n_step_transition, sample_windows
from jaxagents.history.statistics import RunningMoments, masked_mean, standardize
from jaxagents.history.tracker import EpisodeTracker

__all__ = [
    "FeatureUnavailableError",
    "PackedHistoryFeatures",
    "PackedHistoryFeaturesView",
    "Steps",
    "Lanes",
    "to_lanes",
    "n_step_transition",
    "sample_windows",
    "RunningMoments",
    "masked_mean",
    "standardize",
    "EpisodeTracker",
    "pack_history",
]
