"""Data sets, iterators, replay and Minari."""

from jaxagents.data.iterators.array_dataset import ArrayDataset
from jaxagents.data.iterators.base import DatasetIterator
from jaxagents.data.iterators.reading import dataset_iterator, get_next, has_next
from jaxagents.data.iterators.shuffling import minibatches
from jaxagents.data.minari.reading import from_minari, stream_minari
from jaxagents.data.minari.writing import MinariWriter, to_minari
from jaxagents.replay.buffer import ReplayBuffer
from jaxagents.replay.host import HostReplay
from jaxagents.replay.index import ReplayState
from jaxagents.replay.reads import ReplaySample, Transitions

__all__ = [
    "ArrayDataset",
    "DatasetIterator",
    "HostReplay",
    "MinariWriter",
    "ReplayBuffer",
    "ReplaySample",
    "ReplayState",
    "Transitions",
    "dataset_iterator",
    "from_minari",
    "get_next",
    "has_next",
    "minibatches",
    "stream_minari",
    "to_minari",
]
