"""From rewards to learning targets: plain `[T, ...]` arrays in and out."""

from jaxagents.targets.returns import discounted_returns

__all__ = ["discounted_returns"]
