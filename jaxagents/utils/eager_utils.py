"""The iterator functions, where TF-Agents keeps them."""

from jaxagents.data import dataset_iterator, get_next

__all__ = ["dataset_iterator", "get_next"]
