"""Writing episodes to a hidden folder, checking that they read back, and moving them into place.

A kill at any point leaves the data set with what it held.
"""

import errno
import io
import itertools
import json
import os
import shutil
import tempfile
import uuid
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxagents._core.errors import mistake
from jaxagents._core.files import replacing
from jaxagents._core.optional import import_optional
from jaxagents.data.minari.files import HDF5, METADATA, EpisodeFiles, Storing, is_image
from jaxagents.data.minari.spaces import map_space
from jaxagents.history.fields import Fields

# HDF5 puts off some writes until its file is closed. It is closed often, and room is kept for
# those writes and for putting the episodes in place.
_EPISODES_AT_ONCE, _SPARE_BYTES = 16, 2**22
_ARRAYS = ("observations", "actions", "rewards", "terminations", "truncations", "infos")
_LINKS = "linked_episodes"  # An attribute of an HDF5 file of links: how many links we gave it.
_LINK_BYTES = 2**9  # Several times the size of one link.


class Draft:
    """The episodes since the last flush, as a data set that Minari does not list.

    Its folder is made by the first `write`, and again by the first one after a `discard`.
    """

    def __init__(
        self, minari: Any, root: Path, dataset_id: str, storing: Storing, appends: bool
    ) -> None:
        self._minari, self._root, self._id, self._storing = minari, root, dataset_id, storing
        self._storages = minari.dataset.minari_storage.MinariStorage
        # A rename cannot cross disks, and a namespace or a data set may be a link to another.
        place = (root / dataset_id).resolve() if appends else root / dataset_id
        self._folder = next(filter(Path.is_dir, place.parents)) / f".writing-{uuid.uuid4().hex}"
        self.data = self._folder / "draft" / "data"
        self._storage: Any = None
        self.episodes = self._steps = self._checksum = 0
        self.written = 0  # Episodes in all, which `discard` does not reset.
        self._is_torn = False  # Whether a write failed half way, and `_mend` has yet to run.

    def write(self, episodes: Iterator[Fields]) -> None:
        """Adds all of these or, if it fails, none."""
        if self._storage is None:
            self._start()
        self._mend()
        count, steps, checksum = self.episodes, self._steps, self._checksum
        statistics: dict[int, Any] = {}

        def buffer(episode: Fields) -> Any:
            nonlocal count, steps, checksum
            if self._storing.data_format != "hdf5":
                episode["infos"] = self._for_arrow(episode["infos"])
            # h5py can crash on a full disk. It pads arrays, to twice their size at most.
            size = 2 * sum(leaf.nbytes for leaf in jax.tree.leaves(episode)) + _SPARE_BYTES
            _require_room(self._folder, f"episode {count} of data set {self._id!r}", size)
            with np.errstate(all="ignore"):  # Rewards need not be finite.
                statistics[count] = self._minari.EpisodeMetadataCallback()(episode)
            checksum = _checksum(self._as_read(episode), checksum)
            count, steps = count + 1, steps + len(episode["rewards"])
            return self._minari.data_collector.EpisodeBuffer(id=count - 1, **episode)

        self._is_torn, buffers = True, map(buffer, episodes)
        for first in buffers:
            others = itertools.islice(buffers, _EPISODES_AT_ONCE - 1)
            self._storage.update_episodes(itertools.chain([first], others))
            self._storage.update_episode_metadata(statistics.values(), statistics.keys())
            statistics.clear()
        self.written += count - self.episodes
        self.episodes, self._steps, self._checksum, self._is_torn = count, steps, checksum, False

    def create(self, overwrite: bool) -> None:
        """Makes the draft the data set, with one rename."""
        target = self._root / self._id
        self._finish(first_id=0)
        # On a full disk, Minari's `create_namespace` leaves a marker that it cannot read.
        for namespace in reversed(Path(self._id).parents[:-1]):
            marker = self._root / namespace / self._minari.namespace.NAMESPACE_METADATA_FILENAME
            if not marker.exists():
                with replacing(marker, f".{uuid.uuid4().hex}.tmp") as file:
                    file.write(b"{}")
        if overwrite and target.exists():
            _replace(target, self.data.parent)
        else:
            self.data.parent.rename(target)  # Fails if another writer got there first.

    def append_to(self, data: Path) -> None:
        """Adds the episodes to the data set in `data`, and writes to none of its files.

        Readers take the episodes that the metadata counts. So the new ones are put in place first,
        and one rename of the metadata makes them all appear.
        """
        metadata = self._storages.read_raw_metadata(data)
        stored = metadata["total_episodes"]
        added = self._finish(first_id=stored)
        for key in ("total_episodes", "total_steps"):
            metadata[key] += added[key]
        with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
            staged, size = Path(scratch), metadata.get("dataset_size", 0)
            if self._storing.data_format == "hdf5":
                names = self._stage_hdf5(data, stored, staged)
                size -= _megabytes([data / HDF5])
            else:
                names = [str(stored + number) for number in range(self.episodes)]
                for number, name in enumerate(names):
                    for file in (self.data / str(number)).iterdir():
                        _link_or_copy(file, staged / name / file.name)
                _remove_folders_from(data, stored)  # What a killed writer left.
            # Only the new files are measured, or flushes would slow down as the data set grew.
            metadata["dataset_size"] = round(size + _megabytes(staged.rglob("*")), 6)
            (staged / METADATA).write_text(json.dumps(metadata))
            sync(staged)
            for name in names:
                (staged / name).replace(data / name)
            (staged / METADATA).replace(self.data / METADATA).replace(data / METADATA)

    @property
    def is_published(self) -> bool:
        """Whether the episodes are in the data set. The draft's metadata leaves it at that step."""
        return not (self.data / METADATA).exists()

    def discard(self) -> None:
        """Empties the draft, and deletes its folder."""
        self._storage, self._is_torn = None, False
        self.episodes = self._steps = self._checksum = 0
        shutil.rmtree(self._folder, ignore_errors=True)

    def _start(self) -> None:
        storing, version = self._storing, self._minari.__version__
        self.discard()  # An earlier try may have failed half way.
        _require_room(self._folder.parent, f"data set {self._id!r}", _SPARE_BYTES)
        self._folder.mkdir(mode=0o700)
        self.data.parent.mkdir()
        options = {"data_format": storing.data_format, "jpeg_encoding": storing.jpeg_encoding}
        storage = self._storages.new(self.data, *storing.spaces, storing.env_spec, **options)
        storage.update_metadata({"dataset_id": self._id, "minari_version": version})
        # Minari does two things after each episode that take quadratic time in all. It measures
        # every file, and it counts HDF5's groups, one by one unless their order is tracked.
        storage.get_size = lambda: 0.0
        if storing.data_format == "hdf5":
            _open_hdf5(self.data / HDF5, "w").close()
        self._metadata, self._storage = storage.read_raw_metadata(self.data), storage

    def _mend(self) -> None:
        """Takes out what a failed write left."""
        if not self._is_torn:
            return
        if self._storing.data_format == "hdf5":
            with _open_hdf5(self.data / HDF5, "a") as file:
                for number in range(self.episodes, len(file)):
                    del file[f"episode_{number}"]
        else:
            _remove_folders_from(self.data, self.episodes)
        self._write_metadata()
        self._is_torn = False

    def _write_metadata(self, **more: Any) -> dict[str, Any]:
        counts = {"total_episodes": self.episodes, "total_steps": self._steps}
        (self.data / METADATA).write_text(json.dumps(metadata := self._metadata | counts | more))
        return metadata

    def _finish(self, first_id: int) -> dict[str, Any]:
        """Numbers the episodes from `first_id`, reads them back, and gives the metadata."""
        try:
            self._mend()
            if first_id:
                ids = ({"id": first_id + number} for number in range(self.episodes))
                self._storage.update_episode_metadata(ids, range(self.episodes))
            metadata = self._write_metadata(dataset_size=_megabytes(self.data.rglob("*")))
            sync(self.data)
            self._read_back(metadata, first_id)
        except Exception as error:
            self._is_torn = True  # A full disk may have cut the draft's metadata short.
            message = (
                f"The data set {self._id!r} did not read back as it was written, so nothing was "
                "created or replaced. The disk may be full or failing: free some space and write "
                "it again."
            )
            # The error for an unreadable file advises deleting the data set, so quote its cause.
            raise OSError(errno.EIO, f"{message} Cause: {error.__cause__ or error}") from error
        return metadata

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

        if not self._storing.jpeg_encoding:
            return episode
        spaces = zip(("observations", "actions"), self._storing.spaces, strict=True)
        return episode | {key: map_space(leaf, space, key, episode[key]) for key, space in spaces}

    def _read_back(self, metadata: dict[str, Any], first_id: int) -> None:
        stored = self._storages.read_raw_metadata(self.data)
        for key in metadata:
            if stored.get(key) != metadata[key]:
                raise ValueError(f"{METADATA}: {key} differs.")
        files = EpisodeFiles(self._storages.read(self.data), self._id)
        ids, checksum = np.arange(self.episodes), 0
        for number, episode, own in zip(ids, files.episodes(ids), files.metadata(ids), strict=True):
            if (own["id"], own["total_steps"]) != (first_id + number, len(episode["rewards"])):
                raise ValueError(f"episode {number}: its id or total_steps differs.")
            checksum = _checksum(episode, checksum)
        if checksum != self._checksum:
            raise ValueError("the episodes' values differ.")

    def _stage_hdf5(self, data: Path, stored: int, staged: Path) -> list[str]:
        """Puts an append's files in `staged`, and names them in the order to move them in.

        HDF5 cannot be changed safely in place, so the main file becomes a list of links. The
        episodes stay in the files that they were written to, each now named `part-*.hdf5`.
        """
        link = import_optional("h5py", "Minari's HDF5 format").ExternalLink
        total, main = stored + self.episodes, data / HDF5
        _require_room(staged, f"data set {self._id!r}", total * _LINK_BYTES + 2**16)
        new_part, old_part = (f"part-{uuid.uuid4().hex}.hdf5" for _ in range(2))
        parts = {new_part: self.data / HDF5}
        with _open_hdf5(main, "r") as old:
            if old.attrs.get(_LINKS) == len(old) == stored:
                shutil.copyfile(main, staged / HDF5)
            else:
                parts[old_part] = main
                with _open_hdf5(staged / HDF5, "w") as index:
                    index.attrs.update(old.attrs)
                    for name in (f"episode_{number}" for number in range(stored)):
                        was = old.get(name, getlink=True)
                        index[name] = was if isinstance(was, link) else link(old_part, name)
        with _open_hdf5(staged / HDF5, "a") as index:
            for number in range(self.episodes):
                index[f"episode_{stored + number}"] = link(new_part, f"episode_{number}")
            index.attrs[_LINKS] = total
        sync(staged)
        with _open_hdf5(staged / HDF5, "r") as index:  # h5py does not report every failed write.
            last = index.get(f"episode_{total - 1}", getlink=True)
            if len(index) != total or getattr(last, "filename", None) != new_part:
                raise OSError(f"The links of {self._id!r} did not read back, so it is unchanged.")
        for name, path in parts.items():
            _link_or_copy(path, staged / name)
        return [*parts, HDF5]


def _replace(target: Path, draft: Path) -> None:
    """Swaps folders. The old one is set aside apart from the draft, which may be discarded."""
    aside = Path(tempfile.mkdtemp(prefix=".replaced-", dir=target.parent))
    old = aside / target.name
    try:
        target.rename(old)
        draft.rename(target)
    finally:
        if not target.exists():
            old.rename(target)
        shutil.rmtree(aside)


def _link_or_copy(source: Path, target: Path) -> None:
    """Leaves `source` where it is, so that the draft stays whole if the append fails."""
    target.parent.mkdir(exist_ok=True)
    try:
        os.link(source, target)
    except OSError:  # Some disks have no hard links.
        shutil.copyfile(source, target)


def _megabytes(paths: Iterable[Path]) -> float:
    """Minari's `dataset_size`, but not rounded, so that the sizes of many flushes add up."""
    return sum(path.stat().st_size for path in paths) / 1e6


def _checksum(episode: Fields, so_far: int) -> int:
    """A running checksum, so that episodes need not be kept in memory until they are read back."""
    for leaf in jax.tree.leaves([episode[key] for key in _ARRAYS]):
        so_far = zlib.crc32(f"{leaf.dtype}{leaf.shape}".encode(), so_far)
        so_far = zlib.crc32(leaf.tobytes(), so_far)
    return so_far


def _through_jpeg(frame: np.ndarray) -> np.ndarray:
    """The pixels that Minari gives back for a frame: JPEG loses the same detail every time."""
    image, encoded = import_optional("PIL.Image", "jpeg_encoding", "pillow"), io.BytesIO()
    image.fromarray(frame).save(encoded, format="JPEG")
    return np.asarray(image.open(encoded))


def _open_hdf5(path: Path, mode: str) -> Any:
    return import_optional("h5py", "Minari's HDF5 format").File(path, mode, track_order=True)


def _remove_folders_from(data: Path, episode_id: int) -> None:
    """Deletes the Arrow episodes from this id on, which the metadata does not count."""
    end = next(n for n in itertools.count(episode_id) if not (data / str(n)).exists())
    for number in reversed(range(episode_id, end)):  # So that a kill leaves no gap.
        shutil.rmtree(data / str(number))


def _require_room(folder: Path, subject: str, needed: int) -> None:
    if (free := shutil.disk_usage(folder).free) < needed:
        fix = (
            "Nothing that was stored is harmed. Free some space, or point MINARI_DATASETS_PATH at "
            "another disk."
        )
        raise OSError(errno.ENOSPC, mistake(subject, f"{needed:,} bytes free", f"{free:,}", fix))


def sync(folder: Path) -> None:
    """Waits for the disk. Until then a write can still fail, while reading it back succeeds."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb+") as file:
            os.fsync(file.fileno())
