"""`Steps` and its rearrangements."""

from jaxagents.history.lanes import Lanes, to_lanes
from jaxagents.history.packing.features import (
    FeatureUnavailableError,
    PackedHistoryFeatures,
    PackedHistoryFeaturesView,
)
from jaxagents.history.packing.pack import pack_history
from jaxagents.history.statistics.masked import masked_mean, standardize
from jaxagents.history.statistics.moments import RunningMoments
from jaxagents.history.statistics.scaler import ReturnScaler
from jaxagents.history.statistics.tracker import Episodes, EpisodeTracker
from jaxagents.history.steps import Steps
from jaxagents.history.windows import n_step_transition, sample_windows

__all__ = [
    "EpisodeTracker",
    "Episodes",
    "FeatureUnavailableError",
    "Lanes",
    "PackedHistoryFeatures",
    "PackedHistoryFeaturesView",
    "ReturnScaler",
    "RunningMoments",
    "Steps",
    "masked_mean",
    "n_step_transition",
    "pack_history",
    "sample_windows",
    "standardize",
    "to_lanes",
]
