"""Data sets, iterators, replay and Minari."""

from jaxagents.data.array_dataset import ArrayDataset
from jaxagents.data.iterators import dataset_iterator, get_next, has_next
from jaxagents.data.minari_reading import from_minari, stream_minari
from jaxagents.data.minari_writing import to_minari
from jaxagents.data.replay import ReplayBuffer, ReplaySample
from jaxagents.data.shuffling import minibatches

__all__ = [
    "ArrayDataset",
    "ReplayBuffer",
    "ReplaySample",
    "dataset_iterator",
    "from_minari",
    "get_next",
    "has_next",
    "minibatches",
    "stream_minari",
    "to_minari",
]
