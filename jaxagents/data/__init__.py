"""Data sets, iterators, replay and Minari."""

from jaxagents.data.iterators.array_dataset import ArrayDataset
from jaxagents.data.iterators.base import DatasetIterator
from jaxagents.data.iterators.reading import dataset_iterator, get_next, has_next
from jaxagents.data.iterators.shuffling import minibatches
from jaxagents.data.minari.reading import from_minari, stream_minari
from jaxagents.data.minari.writing import to_minari
from jaxagents.replay.buffer import ReplayBuffer, ReplaySample
from jaxagents.replay.ring import ReplayState

__all__ = [
    "ArrayDataset",
    "DatasetIterator",
    "ReplayBuffer",
    "ReplaySample",
    "ReplayState",
    "dataset_iterator",
    "from_minari",
    "get_next",
    "has_next",
    "minibatches",
    "stream_minari",
    "to_minari",
]
