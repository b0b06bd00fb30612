"""`restore`: an Orbax checkpoint of any release, checked against the tree that it is to fill."""

import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents._core.arrays import cast
from jaxagents._core.draws import is_key
from jaxagents._core.errors import mistake, named_leaves, require_concrete
from jaxagents._core.files import reporting_damage
from jaxagents._core.pytrees import named_children, one_level
from jaxagents._core.types import PyTree, Tree
from jaxagents.stored.layouts import STATES

_SAME_SETTINGS = "Make `like` with the settings of the program that saved it."
_OR_A_PART = f"{_SAME_SETTINGS} To restore only a part, pass partial=True."
_STEP_PREFIXES = ("", "step", "checkpoint", "ckpt")


def restore(path: str | os.PathLike[str], like: Tree, *, partial: bool = False) -> Tree:
    """Opens an Orbax checkpoint that any release wrote, and brings its states up to date.

    Host only. Orbax's own `restore` opens today's states too, but lets some mismatches through. In
    a run of several processes, each of them calls this.

    Args:
        path: The folder that a checkpointer wrote. Or a `CheckpointManager`'s, for its latest
            finished step; or that of one step or item.
        like: A tree like the saved one, such as a fresh state or its `jax.eval_shape`. It gives
            the containers, each leaf's dtype and devices, and static settings such as specs and
            batch sizes, which a checkpoint does not hold. Restore shapes that have explicit mesh
            axes under `jax.set_mesh`.
        partial: Reads only what `like` has. Leave a dict's key out, or put `None` in a field's
            place. A replay's state comes whole or not at all.

    Returns:
        `like`, with the saved values.

    Raises:
        FileNotFoundError: There is no such folder.
        ValueError: The folder is damaged, or holds no checkpoint or several runs. Or the trees
            differ, at a path that the error names: a leaf has another shape, its dtype cannot hold
            a value, or a field is missing, extra or `None` on one side.

    Examples:
        >>> import tempfile
        >>> import orbax.checkpoint as ocp
        >>> import jaxagents as ja
        >>> with tempfile.TemporaryDirectory() as folder, ocp.PyTreeCheckpointer() as checkpointer:
        ...     checkpointer.save(f"{folder}/run", {"updates": 7, "epsilon": 0.5})
        ...     ja.restore(f"{folder}/run", {"updates": 0}, partial=True)
        {'updates': 7}
    """
    import orbax.checkpoint as ocp  # Slow to import.

    require_concrete(like, "restore", "Restore first, and pass the result in.")
    folder = _tree_folder(path)
    models = {_names(at): leaf for at, leaf in jax.tree.leaves_with_path(like)}
    shardings = {at: _sharding(leaf) for at, leaf in models.items()}
    # A state that has an upgrade is read whole, since its old fields had other names.
    parts = jax.tree.leaves_with_path(like, is_leaf=lambda node: isinstance(node, tuple(STATES)))
    wanted = {_names(at) for at, _ in parts}

    def what_to_read(at: Any, saved: Any) -> Any:
        is_wanted = any(_names(at[:depth]) in wanted for depth in range(len(at) + 1))
        return saved if is_wanted else ocp.PLACEHOLDER

    def how_to_read(at: Any, saved: Any) -> Any:
        if isinstance(saved, ocp.metadata.StringMetadata):
            return ocp.RestoreArgs(str)
        model: Any = models.get(_names(at))
        sharding = shardings.get(_names(at))
        if sharding and (model.shape, model.dtype) == (saved.shape, saved.dtype):
            return ocp.ArrayRestoreArgs(sharding=sharding)  # Each device reads its own part.
        return ocp.RestoreArgs(np.ndarray)

    fix = "If it was copied, copy the whole folder again. Otherwise use an earlier checkpoint."
    reading = reporting_damage("path", f"a checkpoint that Orbax can read in {folder}", fix)
    with reading, ocp.PyTreeCheckpointer() as checkpointer:
        layout = checkpointer.metadata(folder).item_metadata.tree
        item, options = (jax.tree.map_with_path(f, layout) for f in (what_to_read, how_to_read))
        saved = checkpointer.restore(folder, ocp.args.PyTreeRestore(item, restore_args=options))
    if partial:
        saved = jax.tree.map(lambda x: None if x is ocp.PLACEHOLDER else x, saved)
    return _filled(like, saved, "like")


def _tree_folder(path: str | os.PathLike[str]) -> Any:
    """The folder of one saved tree: `path`, or the only one in it or in its latest step."""
    import orbax.checkpoint as ocp
    from etils import epath  # Orbax's paths, which may be in a cloud's storage.

    folder = epath.Path(path if "://" in os.fspath(path) else os.path.abspath(path))
    if not folder.is_dir():
        raise FileNotFoundError(mistake("path", "a checkpoint's folder", f"none at {folder}"))
    if (folder / "_METADATA").exists():
        return folder
    is_a_step = (folder / "_CHECKPOINT_METADATA").exists()
    # Orbax lists only the folders that it finished writing, but takes any numbered one for a step.
    numbered = [] if is_a_step else ocp.utils.checkpoint_steps_paths(folder)
    if len({x.name.rpartition("_")[0] for x in numbered}) == 1 and all(map(_is_step, numbered)):
        return _tree_folder(max(numbered, key=lambda step: int(step.name.rpartition("_")[2])))
    inner = {*numbered, *(file.parent for file in folder.glob("*/_METADATA"))}
    if len(inner) != 1:
        found = ", ".join(sorted(map(str, inner))) or f"none in {folder}"
        fix = "Pass the folder that holds its _METADATA file, or that of one manager or one step."
        raise ValueError(mistake("path", "one tree that Orbax saved", found, fix))
    return _tree_folder(inner.pop())


def _is_step(folder: Any) -> bool:
    """Whether a `CheckpointManager` wrote this numbered folder.

    A step holds items, and is no tree itself. But a run such as `seed_2` may hold items too, so
    the name must be a step's, unless the item has the name that only a manager gives.
    """
    holds_items = (folder / "_CHECKPOINT_METADATA").exists() and not (folder / "_METADATA").exists()
    is_named_so = folder.name.rpartition("_")[0] in _STEP_PREFIXES
    return holds_items and (is_named_so or (folder / "default").exists())


def _sharding(like: Any) -> Any:
    """The devices that a leaf is tied to. None leaves it free to follow other arguments."""
    sharding: Any = getattr(like, "sharding", None) if getattr(like, "committed", True) else None
    if not isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        return sharding
    # `jax.eval_shape` keeps a mesh's axes, but not its devices.
    if (mesh := jax.sharding.get_mesh()).shape != sharding.mesh.shape:
        fix = "Restore under jax.set_mesh(mesh), or pass real arrays."
        raise ValueError(mistake("like", f"the devices of {sharding.mesh}", "no such mesh", fix))
    return jax.NamedSharding(mesh, sharding.spec)


def _names(path: Any) -> tuple[str, ...]:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def _filled(like: PyTree, saved: PyTree, path: str) -> PyTree:
    """`like`, with the arrays that were saved as plain dicts and lists."""
    if jax.tree_util.all_leaves([like]):
        return _leaf(like, saved, path)
    if jax.tree_util.all_leaves([saved]):
        due = f"a {type(like).__name__}" if jax.tree.leaves(like) else repr(like)
        raise ValueError(mistake(path, f"{due} in the checkpoint", "an array", _OR_A_PART))
    fields = named_children(saved)
    for cls, upgrade in STATES.items():
        if isinstance(like, cls):
            fields = upgrade(fields, like)
    children, structure = one_level(like)
    filled = [
        _filled(child, fields.pop(_names([key])[0], None), f"{path}{key}")
        for key, child in children
    ]
    if extra := [name for name, _ in named_leaves(fields, path)]:
        found = f"{extra[0]} in the checkpoint too"
        raise ValueError(mistake(path, "only its own fields", found, _OR_A_PART))
    return structure.unflatten(filled)


def _leaf(like: Any, saved: Any, path: str) -> Any:
    if not (hasattr(like, "dtype") or isinstance(like, int | float | str)):
        fix = "Pass the states that were saved, such as a HostReplay's `state`."
        raise TypeError(mistake(path, "an array", type(like).__name__, fix))
    if isinstance(like, str) and isinstance(saved, str):
        return saved
    if isinstance(like, str) or not hasattr(saved, "dtype"):
        due = "text" if isinstance(like, str) else "an array"
        found = f"a {type(saved).__name__}" if jax.tree.leaves(saved) else None
        raise ValueError(mistake(path, f"{due} in the checkpoint", found, _SAME_SETTINGS))

    saved = jax.random.key_data(saved) if is_key(saved) else saved
    model = like if hasattr(like, "dtype") else np.asarray(like)
    if holds_keys := jnp.issubdtype(model.dtype, jax.dtypes.prng_key):
        model = jax.eval_shape(jax.random.key_data, like)
    if saved.shape != model.shape:
        due = f"shape {model.shape} in the checkpoint"
        raise ValueError(mistake(path, due, saved.shape, _SAME_SETTINGS))
    if saved.dtype != model.dtype:
        saved = cast(np.asarray(saved), model.dtype, path, f"It was saved as {saved.dtype}.")
    if not isinstance(like, jax.Array | jax.ShapeDtypeStruct):
        return np.asarray(saved) if isinstance(like, np.ndarray) else type(like)(saved)
    # Keys are wrapped last, since JAX cannot send typed keys to other processes' devices.
    placed = jax.device_put(saved, _sharding(like))
    dtype: Any = like.dtype
    return jax.random.wrap_key_data(placed, dtype=dtype) if holds_keys else placed
