"""Writing a data set's files to a hidden folder, and checking that they read back."""

import errno
import io
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxagents._core.errors import mistake
from jaxagents._core.optional import import_optional
from jaxagents.data.minari.files import METADATA, EpisodeFiles, is_image
from jaxagents.data.minari.runs import Runs
from jaxagents.data.minari.spaces import map_space

_SPARE_BYTES = 2**20
_HDF5_ARRAY_BYTES = 3 * 2**10  # HDF5's index and header for one array of one episode
_ARROW_EPISODE_BYTES = 3 * 2**12  # a folder and two files, each of at least one block


def write_draft(
    minari: Any, folder: Path, dataset_id: str, runs: Runs, spaces: list[Any], **options: Any
) -> None:
    """Fills `folder` with the runs. If it returns, they were read back from there unchanged."""
    name = f"data set {dataset_id!r}"
    _require_room(folder.parent, name, _estimate_bytes(runs, spaces, **options))
    storages = minari.dataset.minari_storage.MinariStorage
    storages.new(folder, *spaces, **options)
    # Reopened, to get the spaces as readers will see them: there every Discrete is int64.
    storage = storages.read(folder)

    def buffers() -> Iterator[Any]:
        for episode in runs.episodes(storage.observation_space, storage.action_space):
            # h5py can crash on a full disk, and others may be filling this one too.
            size = sum(np.asarray(leaf).nbytes for leaf in jax.tree.leaves(episode))
            size *= 2 if storage.FORMAT == "hdf5" else 1  # HDF5 pads arrays to whole chunks.
            _require_room(folder, f"episode {episode['id']} of {name}", size)
            yield minari.data_collector.EpisodeBuffer(**episode)

    # Arrow storage measures every file after each episode, in quadratic time. Once is enough.
    storage.get_size = lambda: 0.0
    storage.update_episodes(buffers())
    del storage.get_size
    added = {"dataset_id": dataset_id, "minari_version": minari.__version__}
    added["dataset_size"] = storage.get_size()
    storage.update_metadata(added)
    _flush(folder)

    counts = {"total_episodes": len(runs.lengths), "total_steps": int(runs.lengths.sum())}
    described = map(minari.serialization.serialize_space, spaces)
    due = dict(zip(("observation_space", "action_space"), described, strict=True))
    try:
        stored = storages.read_raw_metadata(folder)
        _compare_metadata(METADATA, stored, due | options | counts | added)
        _compare_episodes(storages.read(folder), dataset_id, runs)
    except Exception as error:
        message = (
            f"The {name} did not read back as it was written, so nothing was created or replaced. "
            "The disk may be full or failing: free some space and write it again."
        )
        # An unreadable file's error advises on stored data sets, so only its cause is quoted.
        raise OSError(errno.EIO, f"{message} Cause: {error.__cause__ or error}") from error


def _estimate_bytes(runs: Runs, spaces: list[Any], data_format: str, jpeg_encoding: bool) -> int:
    """Roughly the size of the files. Compressed data is left out, as its size is not known yet."""

    def row_bytes(_: str, space: Any) -> int:
        if jpeg_encoding and is_image(space):
            return 0
        return int(np.prod(space.shape)) * space.dtype.itemsize

    observation, action = (jax.tree.leaves(map_space(row_bytes, space, "")) for space in spaces)
    row = [*observation, *action, runs.reward_dtype.itemsize, 1, 1]
    episodes, steps = len(runs.lengths), int(runs.lengths.sum())
    arrays = 0 if data_format == "parquet" else steps * sum(row) + episodes * sum(observation)
    overhead = len(row) * _HDF5_ARRAY_BYTES if data_format == "hdf5" else _ARROW_EPISODE_BYTES
    return arrays + episodes * overhead


def _require_room(folder: Path, subject: str, size: int) -> None:
    needed, free = size + _SPARE_BYTES, shutil.disk_usage(folder).free
    if free < needed:
        fix = (
            "Nothing was created or replaced. Free some space, or point MINARI_DATASETS_PATH at "
            "another disk."
        )
        raise OSError(errno.ENOSPC, mistake(subject, f"{needed:,} bytes free", f"{free:,}", fix))


def _flush(folder: Path) -> None:
    """Waits for the disk. Until then a write can still fail, while reading it back succeeds."""
    for parent, _, names in os.walk(folder):
        for name in names:
            with Path(parent, name).open("rb+") as file:
                os.fsync(file.fileno())


def _compare_metadata(subject: str, stored: dict[str, Any], due: dict[str, Any]) -> None:
    for key, value in due.items():
        if stored.get(key) != value:
            raise ValueError(f"{subject}: {key} differs.")


def _compare_episodes(storage: Any, dataset_id: str, runs: Runs) -> None:
    def compare(path: str, space: Any, stored: Any, due: np.ndarray) -> None:
        if storage.jpeg_encoding and is_image(space):
            due = np.stack([_through_jpeg(frame) for frame in due])
        if not np.array_equal(stored, due, equal_nan=True):
            raise ValueError(f"{path} differ.")

    spaces = {"observations": storage.observation_space, "actions": storage.action_space}
    files, ids = EpisodeFiles(storage, dataset_id), np.arange(len(runs.lengths))
    for number, metadata in enumerate(files.metadata(ids)):
        due = {"id": number, "total_steps": runs.lengths[number]}
        _compare_metadata(f"episode {number}", metadata, due)
    for stored, due in zip(files.episodes(ids), runs.episodes(*spaces.values()), strict=True):
        subject = f"episode {due['id']}"
        for key, space in spaces.items():
            map_space(compare, space, f"{subject}: {key}", stored[key], due[key])
        for key in ("rewards", "terminations", "truncations"):
            compare(f"{subject}: {key}", None, stored[key], due[key])


def _through_jpeg(frame: np.ndarray) -> np.ndarray:
    """The pixels that Minari gives back for a frame: JPEG loses the same detail every time."""
    image, encoded = import_optional("PIL.Image", "jpeg_encoding", "pillow"), io.BytesIO()
    image.fromarray(frame).save(encoded, format="JPEG")
    return np.asarray(image.open(encoded))
