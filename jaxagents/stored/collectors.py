"""Collectors as earlier formats pickled them."""

from typing import Any

from jaxagents.envs import Env, adapt
from jaxagents.envs.host_lanes import HostLanes
from jaxagents.envs.suites import gymnasium
from jaxagents.envs.suites.common import layers


class Game:
    """Stands in for format 2's JaxMARL adapter, whose pickles name these two methods."""

    def reset(self) -> None: ...

    def step(self) -> None: ...


def upgrade_host(fields: dict[str, Any]) -> dict[str, Any]:
    """Until format 3, the collector stepped the environment itself. Format 1 had no adapter."""
    if "_lanes" in fields:
        return fields
    env, info_fn = fields["_env"], fields["_info_fn"]
    if "_mode" in fields:
        env = gymnasium.Vector(env, info_fn is not None)
    lanes = HostLanes(env, info_fn, fields["_stamp"])
    return {"_lanes": lanes} | {x: getattr(env, x) for x in ("num_envs", "agents", "action_spec")}


def upgrade(fields: dict[str, Any]) -> dict[str, Any]:
    """Until format 4, a JAX collector held its adapter, and not the user's environment."""
    if "_options" not in fields:
        fields = _with_env(fields)
    return {"_given": fields.get("_env")} | fields


def _with_env(fields: dict[str, Any]) -> dict[str, Any]:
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
