"""Settling how a writer stores episodes: from its arguments, and from the set that it adds to."""

from typing import Any, Literal

import jax

from jaxagents._core.errors import check_choice, mistake, named_leaves
from jaxagents._core.optional import import_optional
from jaxagents._core.types import PyTree
from jaxagents.data.minari.files import Storing, is_image
from jaxagents.data.minari.spaces import check_key, map_space
from jaxagents.specs.conversions import to_gymnasium
from jaxagents.specs.nests import is_spec, named_specs

DataFormat = Literal["hdf5", "arrow", "parquet"]
_JPEG_SIDE = 65_500  # The longest that libjpeg takes.
_SPECS = ("observation_spec", "action_spec")


def settle(
    minari: Any,
    specs: tuple[PyTree, PyTree],
    env: Any,
    data_format: DataFormat | None,
    jpeg_encoding: bool | None,
    existing: Any,
) -> Storing:
    """`existing` is the `MinariDataset` to append to, or None."""
    if data_format is not None:
        check_choice(data_format, "data_format", DataFormat)
    chosen = data_format or ("hdf5" if existing is None else existing.storage.FORMAT)
    usual_jpeg = existing is not None and existing.storage.jpeg_encoding
    jpeg = usual_jpeg if jpeg_encoding is None else jpeg_encoding
    spaces = [_space(spec, name, chosen) for spec, name in zip(specs, _SPECS, strict=True)]
    env_spec = None
    if env is not None:
        # Minari combines only data sets with equal spaces, so it is the environment's that count.
        env_spec, own = _remake(env)
        spaces = _fitting(own, spaces, "env")
    if existing is not None:
        own = [existing.observation_space, existing.action_space]
        spaces = _fitting(own, spaces, f"data set {existing.id!r}")
    # The spaces as readers will get them back, where every Discrete is int64.
    serialization = minari.serialization
    spaces = [serialization.deserialize_space(serialization.serialize_space(x)) for x in spaces]
    if jpeg:
        _check_jpeg(spaces[0], "observation_spec", takes_images=True)
        # Arrow storage pads the actions to the observations' length, but forgets JPEG ones.
        _check_jpeg(spaces[1], "action_spec", takes_images=chosen == "hdf5")
    reward_dtype = existing[0].rewards.dtype if existing and chosen != "hdf5" else None
    storing = Storing(spaces, env_spec, chosen, jpeg, reward_dtype)
    if existing is not None:
        check_appendable(storing, existing)
    return storing


def check_appendable(storing: Storing, dataset: Any) -> None:
    """Refuses to mix episodes that are stored in two ways, or come from two environments."""

    def task(spec: Any) -> Any:
        return spec and (spec.id, spec.kwargs, spec.additional_wrappers)

    pairs = {
        "data_format": (dataset.storage.FORMAT, storing.data_format),
        "specs": ([dataset.observation_space, dataset.action_space], storing.spaces),
        "env": (task(dataset.env_spec), task(storing.env_spec or dataset.env_spec)),
    }
    if any(jax.tree.leaves([map_space(lambda _, x: is_image(x), x, "") for x in storing.spaces])):
        pairs["jpeg_encoding"] = dataset.storage.jpeg_encoding, storing.jpeg_encoding
    for name, (due, found) in pairs.items():
        if due != found:
            fix = "Match it, or write another data set."
            raise ValueError(mistake(name, f"{due}, like data set {dataset.id!r}", found, fix))


def _remake(env: Any) -> tuple[Any, list[Any]]:
    """Makes the environment as `recover_environment` will, and gives its spec and its spaces."""
    gymnasium = import_optional("gymnasium", "Minari data")
    kind = gymnasium.envs.registration.EnvSpec
    spec = env.spec if isinstance(env, gymnasium.Env) else env
    if not isinstance(spec, str | kind):
        expected = "one environment from gymnasium.make, its id or its EnvSpec"
        fix = "For a vector, pass the id of one of its environments. Minari can make no others."
        raise TypeError(mistake("env", expected, type(env).__name__, fix))
    try:
        if isinstance(spec, str):
            with gymnasium.make(spec) as named:
                spec = named.spec
        spec = kind.from_json(spec.to_json())
        with gymnasium.make(spec) as made:
            return spec, [made.observation_space, made.action_space]
    except Exception as error:
        expected, fix = "one that Minari can make again", "Register it, or leave env out."
        raise ValueError(mistake("env", expected, f"this error: {error}", fix)) from error


def _fitting(own: list[Any], given: list[Any], owner: str) -> list[Any]:
    """`own`, if `given` has their structure and shapes. Values are checked as they are written."""
    for name, *spaces in zip(_SPECS, own, given, strict=True):
        due, found = (map_space(lambda _, leaf: list(leaf.shape), x, name) for x in spaces)
        if due != found:
            fix = "Pass the specs and the environment that these steps come from."
            raise ValueError(mistake(name, f"the shapes {due}, like {owner}", found, fix))
    return own


def _space(spec: PyTree, name: str, data_format: str) -> Any:
    named_specs(spec, name)
    for subject, leaf in named_leaves(spec, name, lambda x: is_spec(x) or x in ({}, (), [])):
        # Arrow cannot count the rows of nothing, and on an empty array it crashes the process.
        if data_format != "hdf5" and (not is_spec(leaf) or 0 in leaf.shape):
            fix = "Leave it out, or pass data_format='hdf5'."
            raise ValueError(mistake(subject, "at least one element", leaf, fix))
    for path, _ in jax.tree.leaves_with_path(spec, is_leaf=is_spec):
        for key in (entry.key for entry in path if isinstance(entry, jax.tree_util.DictKey)):
            check_key(key, name)
    return to_gymnasium(spec)


def _check_jpeg(space: Any, name: str, takes_images: bool) -> None:
    """Refuses what Minari would take for an image, and then fail to encode."""

    def check(path: str, leaf: Any) -> None:
        if not is_image(leaf):
            return
        if leaf.shape[2:] not in ((), (3,)) or max(leaf.shape) > _JPEG_SIDE:
            expected = f"an image [H, W] or [H, W, 3] of at most {_JPEG_SIDE:,} a side"
            fix = "JPEG holds no other: reshape it, or pass jpeg_encoding=False."
            raise ValueError(mistake(path, expected, f"shape {leaf.shape}", fix))
        if not takes_images:
            fix = "Only HDF5 encodes those: pass data_format='hdf5' or jpeg_encoding=False."
            raise ValueError(mistake(path, "no image as an action", f"shape {leaf.shape}", fix))

    map_space(check, space, name)
