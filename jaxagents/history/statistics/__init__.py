"""Means, variances and episode returns over valid rows."""

from jaxagents.history.statistics.masked import masked_mean, standardize
from jaxagents.history.statistics.moments import RunningMoments

__all__ = ["RunningMoments", "masked_mean", "standardize"]  # Pickles name them here.
