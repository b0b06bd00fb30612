"""The old names of modules that have moved. A pickle names its class's module, so they stay."""

import importlib
import sys

MOVED = {
    "data.array_dataset": "data.iterators.array_dataset",
    "data.host_iterator": "data.iterators.host",
    "data.iterator_base": "data.iterators.base",
    "data.minari_episodes": "data.minari.episodes",
    "data.minari_reading": "data.minari.reading",
    "data.minari_runs": "data.minari.runs",
    "data.minari_spaces": "data.minari.spaces",
    "data.minari_writing": "data.minari.writing",
    "data.priorities": "replay.priorities",
    "data.replay": "replay.buffer",
    "data.ring": "replay.ring",
    "data.shuffling": "data.iterators.shuffling",
    "data.source": "data.iterators.source",
    "envs.gymnasium_collector": "envs.suites.gymnasium",
    "envs.gymnax_collector": "envs.suites.gymnax",
    "history.counting": "history.packing.counting_sort",
    "history.packed": "history.packing.features",
    "history.ranking": "history.packing.order",
    "history.tracker": "history.statistics.tracker",
    "specs.messages": "specs.files.messages",
    "specs.pbtxt": "specs.files.pbtxt",
    "specs.protos": "specs.files.protos",
    "specs.registration": "specs.tree_key",
    "utils.guard": "compiling.guard",
    "utils.jitted": "compiling.jitted",
    "utils.lifting": "compiling.lifting",
}

for old, new in MOVED.items():
    module = sys.modules[f"jaxagents.{old}"] = importlib.import_module(f"jaxagents.{new}")
    package, name = old.split(".")
    setattr(importlib.import_module(f"jaxagents.{package}"), name, module)
