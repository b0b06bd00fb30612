"""Batching data, and iterating over it eagerly or in compiled code."""

from jaxagents.data._array_dataset import ArrayDataset
from jaxagents.data._iterators import dataset_iterator, get_next, has_next
from jaxagents.data._shuffling import minibatches

__all__ = ["ArrayDataset", "dataset_iterator", "get_next", "has_next", "minibatches"]
