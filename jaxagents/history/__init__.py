"""`Steps` and its rearrangements."""

from jaxagents.history.packed import (
    FeatureUnavailableError,
    PackedHistoryFeatures,
    PackedHistoryFeaturesView,
)
from jaxagents.history.packing import pack_history
from jaxagents.history.steps import Steps

__all__ = [
    "FeatureUnavailableError",
    "PackedHistoryFeatures",
    "PackedHistoryFeaturesView",
    "Steps",
    "pack_history",
]
