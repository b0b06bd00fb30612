"""How each class's fields have changed from one format to the next.

An upgrade takes the fields as any format stored them, by name, and gives today's. Those of
states also get the state that a checkpoint is to fill, or None for a pickle.
"""

from collections.abc import Callable
from typing import Any

from jaxagents.data.minari.episodes import EpisodeReader
from jaxagents.data.minari.files import EpisodeFiles
from jaxagents.envs import Collector, Env, adapt
from jaxagents.envs.host.collector import HostCollector
from jaxagents.envs.host.lanes import HostLanes
from jaxagents.envs.suites import dm_env, gymnasium, pettingzoo
from jaxagents.envs.suites.common import layers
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


class Game:
    """Stands in for format 2's JaxMARL adapter, whose pickles name these two methods."""

    def reset(self) -> None: ...

    def step(self) -> None: ...


def _host_collector(fields: Stored) -> Stored:
    """Until format 3, the collector stepped the environment itself. Format 1 had no adapter."""
    if "_lanes" in fields:
        return fields
    env, info_fn = fields["_env"], fields["_info_fn"]
    if "_mode" in fields:
        env = gymnasium.Vector(env, info_fn is not None)
    lanes = HostLanes(env, info_fn, fields["_stamp"])
    return {"_lanes": lanes} | {x: getattr(env, x) for x in ("num_envs", "agents", "action_spec")}


def _collector(fields: Stored) -> Stored:
    """Up to format 3, a JAX collector held its adapter, and not the user's environment."""
    if "_options" not in fields:
        fields = _with_env(fields)
    return {"_given": fields.get("_env")} | fields


def _with_env(fields: Stored) -> Stored:
    """In format 2, it held its adapter's functions and not an `Env`."""
    old = fields["_env"]
    suites = _suites_env(old.reset)
    env = Env(old.reset, old.step, fields["action_spec"]) if suites is None else adapt(suites)
    # With a `time_limit`, the repeat is that of Playground's config, which format 2 did not apply.
    repeat = env.action_repeat if env.time_limit is None else 1
    options = old.max_episode_steps, repeat, old.info_fn, old.resets, old.env_params_axes
    kept = {name: fields[name] for name in ("num_envs", "action_spec", "_seen_spec")}
    env = env.replace(action_spec=fields["action_spec"], params=fields.get("_default_params"))
    return kept | {"_env": env, "_options": options, "agents": env.agents}


def _suites_env(reset: Any) -> Any:
    """The environment that an adapter's `reset` was made from, or None for a user's own."""
    if isinstance(game := getattr(reset, "__self__", None), Game):
        env, core = vars(game)["_env"], vars(game)["_base"]
        return _wrapped(core, layers(env, "_env", lambda x: type(x) is type(core))[:-1], "_env")
    package, _, suite = getattr(getattr(reset, "func", None), "__module__", "").rpartition(".")
    if package != "jaxagents.envs.suites":
        return None
    env = reset.args[0]
    return _wrapped(env.args[0], env.args[1], "env") if suite == "brax" else env


def _wrapped(core: Any, wrappers: list[Any], inner: str) -> Any:
    """The wrappers are the pickle's own, so they can be changed in place."""
    for wrapper in reversed(wrappers):
        vars(wrapper)[inner], core = core, wrapper
    return core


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
    Collector: _collector,
    HostCollector: _host_collector,
    gymnasium.Vector: _vector,
    gymnasium.Single: _single,
    dm_env.Single: _single,
    pettingzoo.Single: _pettingzoo,
    EpisodeReader: _minari_reader,
}
