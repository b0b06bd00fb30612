"""A pickle names the module of each class and function. Here the old names lead to today's."""

import sys
from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from jaxagents._core.pytrees import serializable
from jaxagents.stored import layouts

# For each module that old pickles name: today's modules, and the names that moved to each.
_MOVED = {
    "data.array_dataset": {
        "data.iterators.array_dataset": "ArrayDataset ArrayIterator _Empty _Plan"
    },
    "data.iterators": {"data": "dataset_iterator get_next has_next"},
    "data.minari_reading": {"data.minari.reading": "from_minari stream_minari _Chunks"},
    "data.minari_writing": {"data": "to_minari"},
    "data.priorities": {"replay.priorities": "Priorities"},
    "data.replay": {"data": "ReplayBuffer ReplaySample", "stored.replay": "Indices"},
    "data.ring": {"data": "ReplayState"},
    "data.shuffling": {"data": "minibatches"},
    "envs.compiled_loop": {"envs": "CollectorState"},
    "envs.collector": {"envs": "CollectorState", "envs.making": "EnvCollector"},
    "envs.gymnasium_collector": {"envs": "GymnasiumCollector"},
    "envs.gymnax_collector": {"envs": "GymnaxCollector"},
    "envs.host_env": {"envs.host.env": "EnvList", "envs.host.results": "Layout"},
    "envs.host_lanes": {"envs.host.lanes": "HostLanes"},
    "envs.host_loop": {"envs.host.collector": "HostCollector HostState"},
    "envs.suites.gymnax": {"envs": "GymnaxCollector"},
    "history.packed": {
        "history": "FeatureUnavailableError PackedHistoryFeatures PackedHistoryFeaturesView"
    },
    "history.packing.features": {
        "history": "FeatureUnavailableError PackedHistoryFeatures PackedHistoryFeaturesView"
    },
    "history.packing.pack": {"history": "pack_history"},
    "history.statistics": {"history": "RunningMoments masked_mean standardize"},
    "history.statistics.masked": {"history": "masked_mean standardize"},
    "history.statistics.moments": {"history": "RunningMoments"},
    "history.statistics.scaler": {"history": "ReturnScaler"},
    "history.statistics.totals": {"history.moments": "Sum"},
    "history.statistics.tracker": {"history": "EpisodeTracker Episodes"},
    "history.tracker": {"history": "EpisodeTracker Episodes"},
    "specs.files.named_tuples": {"specs.files": "__getattr__"},
    "specs.files.pbtxt": {"specs.tensor_spec": "from_pbtxt_file to_pbtxt_file"},
    "specs.files.protos": {"specs.tensor_spec": "from_packed_proto from_proto to_proto"},
    "specs.pbtxt": {"specs.tensor_spec": "from_pbtxt_file to_pbtxt_file"},
    "specs.protos": {"specs.tensor_spec": "from_packed_proto from_proto to_proto"},
    "specs.registration": {"specs.classes": "_TreeKey"},
    "specs.transforms": {
        "specs.tensor_spec": "add_outer_dim add_outer_dims_nest from_spec remove_outer_dims_nest "
        "to_array_spec with_dtype"
    },
    "specs.tree_key": {"specs.classes": "_TreeKey"},
    "replay.index": {"stored.replay": "Indices"},
    "replay.priorities": {"stored.replay": "Exponent"},
    "replay.ring": {"data": "ReplayState"},
    "replay.transitions": {"data": "Transitions"},
    "replay.windows": {"data": "ReplaySample"},
    "stored.layouts": {"stored.replay": "Exponent"},
}
_RENAMED = {
    "data.minari_episodes:Episodes": "data.minari.episodes:EpisodeReader",
    "envs.gymnasium_collector:GymnasiumState": "envs.host.collector:HostState",
    "envs.suites.jaxmarl:_Game": "stored.layouts:Game",
    "replay.index:ShiftedIndices": "stored.replay:Indices",
    "replay.shared:SharedState": "data:ReplayState",
}


def install() -> None:
    """Runs once, when the rest of jaxagents has been imported."""
    today = _RENAMED | {
        f"{old}:{name}": f"{new}:{name}"
        for old, places in _MOVED.items()
        for new, names in places.items()
        for name in names.split()
    }
    for old, new in today.items():
        module, name = f"jaxagents.{old}".split(":")
        holder = sys.modules.setdefault(module, ModuleType(module))
        setattr(holder, name, resolve_name(f"jaxagents.{new}"))

    for cls, upgrade in layouts.OBJECTS.items():
        _upgrade_on_load(cls, upgrade)
    for cls, upgrade_state in layouts.STATES.items():
        _upgrade_on_load(cls, partial(upgrade_state, like=None))
        serializable(cls, upgrade_state)


def _upgrade_on_load(cls: Any, upgrade: Callable[[layouts.Stored], layouts.Stored]) -> None:
    def load(self: Any, fields: layouts.Stored) -> None:
        vars(self).update(upgrade(fields))

    cls.__setstate__ = load
