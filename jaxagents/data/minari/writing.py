"""`Steps` as a Minari data set, which appears whole or not at all."""

from __future__ import annotations

import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

import jax
import numpy as np

from jaxagents._core.errors import mistake, named_leaves, require_concrete
from jaxagents._core.optional import import_optional
from jaxagents._core.types import PyTree
from jaxagents.data.minari.draft import write_draft
from jaxagents.data.minari.files import ARROW_STEPS, METADATA, PACKAGE, is_image
from jaxagents.data.minari.runs import Runs
from jaxagents.data.minari.spaces import map_space
from jaxagents.history.steps import Steps
from jaxagents.specs.conversions import to_gymnasium
from jaxagents.specs.nests import is_spec, named_specs

if TYPE_CHECKING:
    from minari import MinariDataset

DataFormat = Literal["hdf5", "arrow", "parquet"]
_JPEG_SIDE = 65_500  # The longest that libjpeg takes.


def to_minari(
    steps: Steps,
    dataset_id: str,
    *,
    observation_spec: PyTree,
    action_spec: PyTree,
    data_format: DataFormat = "hdf5",
    jpeg_encoding: bool = False,
    overwrite: bool = False,
) -> MinariDataset:
    """Writes each run as an episode of a new local data set, and returns that. Host only.

    Runs go lane after lane, and one that did not terminate is marked truncated. The data set
    appears only once it has been read back and found equal. A call that fails leaves no new data
    set, and any old one as it was.

    Args:
        steps: `[T]` or `[T, B]` steps with `next_observation`, and without `extras` or `info`.
        dataset_id: Such as `"cartpole/expert-v0"`, under `MINARI_DATASETS_PATH`.
        observation_spec: Specs of one observation, nested in dicts and tuples.
        action_spec: The same for one action.
        data_format: `"hdf5"`, or `"arrow"` or `"parquet"` for episodes of up to 32,767 steps.
        jpeg_encoding: Store uint8 images of 32 by 32 and up as JPEG, which changes their pixels.
            They must be shaped `[H, W]` or `[H, W, 3]`.
        overwrite: Replace a data set that has this id.

    Raises:
        OSError: The disk has too little room, or did not keep what was written.
    """
    minari = import_optional("minari", "to_minari", PACKAGE)
    require_concrete(steps, "to_minari", "Return the steps from compiled code, and write them.")
    if data_format not in get_args(DataFormat):
        raise ValueError(
            mistake("data_format", f"one of {get_args(DataFormat)}", repr(data_format))
        )
    for name, flag in (("jpeg_encoding", jpeg_encoding), ("overwrite", overwrite)):
        if not isinstance(flag, bool):
            raise TypeError(mistake(name, "True or False", repr(flag)))
    target = _target(minari, dataset_id, overwrite)
    specs = {"observation_spec": observation_spec, "action_spec": action_spec}
    spaces = [_space(spec, name, data_format) for name, spec in specs.items()]
    if jpeg_encoding:
        _check_jpeg(spaces[0], "observation_spec", takes_images=True)
        # Arrow storage pads the actions to the observations' length, but forgets JPEG ones.
        _check_jpeg(spaces[1], "action_spec", takes_images=data_format == "hdf5")
    runs = Runs(steps)
    if data_format != "hdf5" and runs.lengths.max() > ARROW_STEPS:
        subject, found = runs.subject(int(np.argmax(runs.lengths))), runs.lengths.max()
        fix = f"Minari 0.5 misreads longer {data_format} episodes: pass data_format='hdf5'."
        raise ValueError(mistake(subject, f"at most {ARROW_STEPS:,} steps", found, fix))

    # Beside the data sets, so that a rename can move it; hidden, so that Minari never lists it.
    root = minari.storage.get_dataset_path().absolute()
    with tempfile.TemporaryDirectory(prefix=".writing-", dir=root) as folder:
        draft = Path(folder, "draft")
        draft.mkdir()
        options = {"data_format": data_format, "jpeg_encoding": jpeg_encoding}
        write_draft(minari, draft / "data", dataset_id, runs, spaces, **options)
        _create_namespaces(minari, root, dataset_id, Path(folder))
        if overwrite and target.exists():
            _replace(target, draft)
        else:
            draft.rename(target)  # Fails if another writer got there first.
    return minari.MinariDataset(target / "data")


def _target(minari: Any, dataset_id: str, overwrite: bool) -> Path:
    """The folder of the data set, if it may be written."""
    if not isinstance(dataset_id, str):
        raise TypeError(mistake("dataset_id", "a string", type(dataset_id).__name__))
    match = minari.dataset.minari_dataset.DATASET_ID_RE.fullmatch(dataset_id)
    if not match or match["version"] is None or "//" in dataset_id:
        expected = "an id such as 'expert-v0' or 'cartpole/expert-v0'"
        raise ValueError(mistake("dataset_id", expected, repr(dataset_id)))
    target: Path = minari.storage.get_dataset_path(dataset_id).absolute()
    if target.exists() and not (target / "data" / METADATA).exists():
        found = f"{target}, which is not a data set"
        raise ValueError(mistake("dataset_id", "a free id", found, "Choose another."))
    if target.exists() and not overwrite:
        fix = "Choose another, or pass overwrite=True."
        found = f"{dataset_id!r}, which already exists"
        raise ValueError(mistake("dataset_id", "a free id", found, fix))
    return target


def _space(spec: PyTree, name: str, data_format: str) -> Any:
    named_specs(spec, name)
    for subject, leaf in named_leaves(spec, name, lambda x: is_spec(x) or x in ({}, (), [])):
        # Arrow cannot count the rows of nothing, and on an empty array it crashes the process.
        if data_format != "hdf5" and (not is_spec(leaf) or 0 in leaf.shape):
            fix = "Leave it out, or pass data_format='hdf5'."
            raise ValueError(mistake(subject, "at least one element", leaf, fix))
    for path, _ in jax.tree.leaves_with_path(spec, is_leaf=is_spec):
        for key in (entry.key for entry in path if isinstance(entry, jax.tree_util.DictKey)):
            # JSON turns keys into strings, and HDF5 reads them as paths.
            if not isinstance(key, str) or "/" in key or key in ("", "."):
                expected = "keys that are names, without '/'"
                raise ValueError(mistake(name, expected, repr(key), "Rename it."))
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


def _create_namespaces(minari: Any, root: Path, dataset_id: str, scratch: Path) -> None:
    """Marks each parent folder as a namespace. On a full disk, Minari's call leaves a bad file."""
    for namespace in reversed(Path(dataset_id).parents[:-1]):
        marker = root / namespace / minari.namespace.NAMESPACE_METADATA_FILENAME
        if not marker.exists():
            (scratch / marker.name).write_text("{}")
            marker.parent.mkdir(exist_ok=True)
            (scratch / marker.name).replace(marker)


def _replace(target: Path, draft: Path) -> None:
    """Swaps folders. The old one waits outside the temporary folder, which is always deleted."""
    aside = Path(tempfile.mkdtemp(prefix=".replaced-", dir=target.parent))
    old = aside / target.name
    try:
        target.rename(old)
        draft.rename(target)
    finally:
        if not target.exists():
            old.rename(target)
        shutil.rmtree(aside)
