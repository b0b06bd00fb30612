"""Writing episodes to a hidden folder, and checking that they read back."""

import errno
import io
import itertools
import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxagents._core.errors import mistake
from jaxagents._core.optional import import_optional
from jaxagents.data.minari.files import HDF5, METADATA, EpisodeFiles, Storing, is_image
from jaxagents.data.minari.spaces import map_space
from jaxagents.history.fields import Fields

# HDF5 puts off some writes until its file is closed. It is closed often, and room is kept for
# them and for putting the episodes in place.
_EPISODES_AT_ONCE, _SPARE_BYTES = 16, 2**22
_ARRAYS = ("observations", "actions", "rewards", "terminations", "truncations", "infos")


class Draft:
    """A data set that Minari does not list, in `folder / "draft"`."""

    def __init__(self, minari: Any, root: Path, dataset_id: str, storing: Storing) -> None:
        self._minari, self.dataset_id, self.storing = minari, dataset_id, storing
        require_room(root, f"data set {dataset_id!r}", _SPARE_BYTES)
        # Beside the data sets, so that a rename can move it.
        self.folder = Path(tempfile.mkdtemp(prefix=".writing-", dir=root))
        self.data = self.folder / "draft" / "data"
        self.episodes = self.steps = self._checksum = 0
        self._is_torn = False  # Whether it may hold episodes of a `write` that failed.
        try:
            self._create()
        except BaseException:
            self.discard()
            raise

    def write(self, episodes: Iterator[Fields]) -> None:
        """Adds all of these or, if it fails, none."""
        self._mend()
        count, steps, checksum = self.episodes, self.steps, self._checksum

        def buffer(episode: Fields) -> Any:
            nonlocal count, steps, checksum
            if self.storing.data_format != "hdf5":
                episode["infos"] = self._for_arrow(episode["infos"])
            # h5py can crash on a full disk. It pads arrays, to twice their size at most.
            size = 2 * sum(leaf.nbytes for leaf in jax.tree.leaves(episode)) + _SPARE_BYTES
            require_room(self.folder, f"episode {count} of data set {self.dataset_id!r}", size)
            checksum = _checksum(self._as_read(episode), checksum)
            count, steps = count + 1, steps + len(episode["rewards"])
            return self._minari.data_collector.EpisodeBuffer(id=count - 1, **episode)

        self._is_torn, buffers = True, map(buffer, episodes)
        for first in buffers:
            others = itertools.islice(buffers, _EPISODES_AT_ONCE - 1)
            self._storage.update_episodes(itertools.chain([first], others))
        self.episodes, self.steps, self._checksum, self._is_torn = count, steps, checksum, False

    def finish(self, first_id: int) -> None:
        """Numbers the episodes from `first_id`. If it returns, the disk gave them back whole."""
        try:
            self._mend()
            if first_id:
                ids = ({"id": first_id + number} for number in range(self.episodes))
                self._storage.update_episode_metadata(ids, range(self.episodes))
            size = float(type(self._storage).get_size(self._storage))
            counts = {"total_episodes": self.episodes, "total_steps": self.steps}
            metadata = self._metadata | counts | {"dataset_size": size}
            (self.data / METADATA).write_text(json.dumps(metadata))
            sync(self.data)
            self._read_back(metadata, first_id)
        except Exception as error:
            message = (
                f"The data set {self.dataset_id!r} did not read back as it was written, so nothing "
                "was created or replaced. The disk may be full or failing: free some space and "
                "write it again."
            )
            # An unreadable file's error advises on stored data sets, so only its cause is quoted.
            raise OSError(errno.EIO, f"{message} Cause: {error.__cause__ or error}") from error

    @property
    def is_published(self) -> bool:
        """Its metadata is the last thing to leave, so this holds even just after a Ctrl-C."""
        return not (self.data / METADATA).exists()

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _create(self) -> None:
        storing, storages = self.storing, self._minari.dataset.minari_storage.MinariStorage
        self.data.parent.mkdir()
        options = {"data_format": storing.data_format, "jpeg_encoding": storing.jpeg_encoding}
        names = {"dataset_id": self.dataset_id, "minari_version": self._minari.__version__}
        self._storage = storages.new(self.data, *storing.spaces, storing.env_spec, **options)
        self._storage.update_metadata(names)
        self._metadata = storages.read_raw_metadata(self.data)
        # Minari does two things after each episode that take quadratic time in all. It measures
        # every file, and it counts HDF5's groups, one by one unless their order is tracked.
        self._storage.get_size = lambda: 0.0
        if storing.data_format == "hdf5":
            open_hdf5(self.data / HDF5, "w").close()

    def _mend(self) -> None:
        """Takes out what a failed `write` left."""
        if not self._is_torn:
            return
        if self.storing.data_format == "hdf5":
            with open_hdf5(self.data / HDF5, "a") as file:
                for number in range(self.episodes, len(file)):
                    del file[f"episode_{number}"]
        else:
            remove_folders_from(self.data, self.episodes)
        counts = {"total_episodes": self.episodes, "total_steps": self.steps}
        (self.data / METADATA).write_text(json.dumps(self._metadata | counts))
        self._is_torn = False

    def _for_arrow(self, infos: Fields) -> Fields:
        """Minari cannot read back an Arrow info of one number a step, unless it is a column."""
        is_nested = any(isinstance(value, dict) for value in infos.values())
        if is_nested and self._minari.__version__.startswith("0.5."):
            fix = "Minari 0.5 misreads those in Arrow: flatten it, or pass data_format='hdf5'."
            raise ValueError(mistake("steps.info", "a dict of arrays", "nested dicts", fix))
        return jax.tree.map(lambda x: x[:, None] if x.ndim == 1 else x, infos)

    def _as_read(self, episode: Fields) -> Fields:
        """The episode as Minari should give it back."""

        def leaf(_: str, space: Any, rows: np.ndarray) -> np.ndarray:
            return np.stack([_through_jpeg(x) for x in rows]) if is_image(space) else rows

        if not self.storing.jpeg_encoding:
            return episode
        spaces = zip(("observations", "actions"), self.storing.spaces, strict=True)
        return episode | {key: map_space(leaf, space, key, episode[key]) for key, space in spaces}

    def _read_back(self, metadata: dict[str, Any], first_id: int) -> None:
        storages = self._minari.dataset.minari_storage.MinariStorage
        stored = storages.read_raw_metadata(self.data)
        for key in metadata:
            if stored.get(key) != metadata[key]:
                raise ValueError(f"{METADATA}: {key} differs.")
        files, ids = EpisodeFiles(storages.read(self.data), self.dataset_id), range(self.episodes)
        checksum, read = 0, (get(np.array(ids)) for get in (files.episodes, files.metadata))
        for number, episode, own in zip(ids, *read, strict=True):
            if (own["id"], own["total_steps"]) != (first_id + number, len(episode["rewards"])):
                raise ValueError(f"episode {number}: its id or total_steps differs.")
            checksum = _checksum(episode, checksum)
        if checksum != self._checksum:
            raise ValueError("the episodes' values differ.")


def _checksum(episode: Fields, so_far: int) -> int:
    """It stands in for the episodes, which need not be kept until they are read back."""
    for leaf in jax.tree.leaves([episode[key] for key in _ARRAYS]):
        so_far = zlib.crc32(f"{leaf.dtype}{leaf.shape}".encode(), so_far)
        so_far = zlib.crc32(leaf.tobytes(), so_far)
    return so_far


def _through_jpeg(frame: np.ndarray) -> np.ndarray:
    """The pixels that Minari gives back for a frame: JPEG loses the same detail every time."""
    image, encoded = import_optional("PIL.Image", "jpeg_encoding", "pillow"), io.BytesIO()
    image.fromarray(frame).save(encoded, format="JPEG")
    return np.asarray(image.open(encoded))


def open_hdf5(path: Path, mode: str) -> Any:
    return import_optional("h5py", "Minari's HDF5 format").File(path, mode, track_order=True)


def remove_folders_from(data: Path, episode_id: int) -> None:
    """Deletes the Arrow episodes from this id on, which the metadata does not count."""
    end = next(n for n in itertools.count(episode_id) if not (data / str(n)).exists())
    for number in reversed(range(episode_id, end)):  # So that a kill leaves no gap.
        shutil.rmtree(data / str(number))


def require_room(folder: Path, subject: str, needed: int) -> None:
    if (free := shutil.disk_usage(folder).free) < needed:
        fix = (
            "Nothing that was stored is harmed. Free some space, or point MINARI_DATASETS_PATH at "
            "another disk."
        )
        raise OSError(errno.ENOSPC, mistake(subject, f"{needed:,} bytes free", f"{free:,}", fix))


def sync(folder: Path) -> None:
    """Waits for the disk. Until then a write can still fail, while reading it back succeeds."""
    for parent, _, names in os.walk(folder):
        for name in names:
            with Path(parent, name).open("rb+") as file:
                os.fsync(file.fileno())
