"""From rewards to learning targets: plain `[T, ...]` arrays in and out."""

from jaxagents.targets.advantages import gae, retrace, vtrace
from jaxagents.targets.returns import discounted_returns, lambda_returns, n_step_returns

__all__ = ["discounted_returns", "gae", "lambda_returns", "n_step_returns", "retrace", "vtrace"]
