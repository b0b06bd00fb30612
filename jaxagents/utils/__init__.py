"""TF-Agents' import paths: `common` and `eager_utils`."""

from jaxagents.utils import common, eager_utils

__all__ = ["common", "eager_utils"]
