"""Batches of arrays or of any Python iterable, read eagerly or inside compiled code."""

from jaxagents.data.iterators.reading import dataset_iterator, get_next, has_next

__all__ = ["dataset_iterator", "get_next", "has_next"]  # Pickles name them here.
