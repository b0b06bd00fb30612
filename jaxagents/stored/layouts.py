"""How each class's fields have changed from one format to the next.

An upgrade takes the fields as any format stored them, by name, and gives today's. Those of
states also get the state that a checkpoint is to fill, or None for a pickle.
"""

from collections.abc import Callable
from typing import Any

from jaxagents.data.minari.episodes import EpisodeReader
from jaxagents.data.minari.files import EpisodeFiles
from jaxagents.envs.suites import dm_env, gymnasium, pettingzoo
from jaxagents.history import EpisodeTracker, ReturnScaler, RunningMoments
from jaxagents.history.moments import Sum
from jaxagents.replay.index import Handles, ReplayState
from jaxagents.replay.priorities import Priorities
from jaxagents.stored import replay

Stored = dict[str, Any]


def _moments(fields: Stored, like: Any) -> Stored:
    """Until format 3, the figures were plain floats."""
    if "count" not in fields:
        return fields
    return {f"_{name}": Sum.of(x) for name, x in fields.items()}


def _lane_totals(fields: Stored, like: Any) -> Stored:
    """Until format 3, each lane's return was a plain float."""
    if not hasattr(fields.get("_returns"), "shape"):
        return fields
    return fields | {"_returns": Sum.of(fields["_returns"])}


def _vector(fields: Stored) -> Stored:
    return {"_keeps_info": True} | fields


def _single(fields: Stored) -> Stored:
    """Until format 3, the user's environment had another name, and no action was repeated."""
    if "env" not in fields:
        fields.pop("step", None)
        fields |= {"env": fields.pop("_env", fields["part"]), "repeat": 1}
    return fields


def _pettingzoo(fields: Stored) -> Stored:
    """Until format 3, all agents' masks were in one place, and turns went unnoticed."""
    if isinstance(beside := fields["_beside"], bool):
        fields = _single(fields)
        fields["_beside"] = fields["_split"] = set(fields["agents"] if beside else ())
        fields["_turns"] = pettingzoo.turns_of(fields["env"])
    return fields


def _minari_reader(fields: Stored) -> Stored:
    """In format 1, a stream read from Minari's storage itself."""
    if "_storage" not in fields:
        return fields
    files = EpisodeFiles(fields.pop("_storage"), fields.pop("name"))
    return {"files": files, "_x64_off": fields.pop("_rounds"), "_warned": False} | fields


# Classes whose arrays changed, in pickles and in checkpoints alike.
STATES: dict[type, Callable[..., Stored]] = {
    RunningMoments: _moments,
    EpisodeTracker: _lane_totals,
    ReturnScaler: _lane_totals,
    ReplayState: replay.state,
    Priorities: replay.priorities,
    Handles: replay.handles,
}
# Classes that hold no state for a checkpoint, so that only their pickles need an upgrade.
OBJECTS: dict[type, Callable[[Stored], Stored]] = {
    gymnasium.Vector: _vector,
    gymnasium.Single: _single,
    dm_env.Single: _single,
    pettingzoo.Single: _pettingzoo,
    EpisodeReader: _minari_reader,
}
