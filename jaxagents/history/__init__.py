"""`Steps` and its rearrangements."""

from jaxagents.history.lanes import Lanes, to_lanes
from jaxagents.history.moments import RunningMoments, masked_mean, standardize
from jaxagents.history.packing import (
    FeatureUnavailableError,
    PackedHistoryFeatures,
    PackedHistoryFeaturesView,
    pack_history,
)
from jaxagents.history.steps import Steps
from jaxagents.history.trackers import Episodes, EpisodeTracker, ReturnScaler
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
