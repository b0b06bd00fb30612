"""Opening a Minari data set's files, with errors that name the data set and the file."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxagents._core.errors import mistake
from jaxagents._core.files import reporting_damage
from jaxagents._core.optional import import_optional
from jaxagents.specs import conversions

PACKAGE = "minari[hdf5,arrow,create]"
# Arrow splits a table every 2**15 rows, and Minari 0.5 takes each piece for an episode.
ARROW_STEPS = 2**15 - 1
METADATA = "metadata.json"
HDF5 = "main_data.hdf5"
# Opening an HDF5 file is slow, and keeping it open grows its cache.
_HDF5_EPISODES = 64


class Storing(NamedTuple):
    """How a data set's episodes are written."""

    spaces: list[Any]  # Of an observation and of an action.
    env_spec: Any
    data_format: str
    jpeg_encoding: bool
    reward_dtype: np.dtype | None  # That of the Arrow episodes that are stored already.


def is_image(space: Any) -> bool:
    """Whether Minari stores this leaf as JPEG under `jpeg_encoding`."""
    storage = import_optional("minari.dataset.minari_storage", "Minari data", PACKAGE)
    return storage.is_image_space(space)


def damaged(*paths: Path) -> str:
    """The repair for files that are unreadable, or that disagree with the rest."""
    listed = " and ".join(map(str, paths))
    return f"Check {listed}. If the data set is damaged, delete it and record or fetch it again."


def open_dataset(dataset: Any, purpose: str) -> Any:
    """A `MinariDataset` from itself or from the id of a local one."""
    minari = import_optional("minari", purpose, PACKAGE)
    if isinstance(dataset, minari.MinariDataset):
        return _without_false_jpeg(minari, dataset)
    if not isinstance(dataset, str):
        fix = "To read a folder, pass minari.MinariDataset(folder / 'data')."
        found = type(dataset).__name__
        raise TypeError(mistake("dataset", "a MinariDataset or its id", found, fix))
    folder = minari.storage.get_dataset_path(dataset) / "data"
    if not folder.exists():
        found = f"none named {dataset!r} in {minari.storage.get_dataset_path()}"
        fix = "Check the id and MINARI_DATASETS_PATH, or fetch it with minari.download_dataset."
        raise ValueError(mistake("dataset", "a local data set", found, fix))
    return open_folder(minari, folder, dataset)


def open_folder(minari: Any, folder: Path, dataset_id: str) -> Any:
    """The `MinariDataset` whose files are in `folder`."""
    subject = f"data set {dataset_id!r}"
    with _reading(subject, folder / METADATA):
        metadata = minari.dataset.minari_storage.MinariStorage.read_raw_metadata(folder)
        counts = {key: metadata[key] for key in ("total_episodes", "total_steps")}
        lacks_rows = metadata["data_format"] == "hdf5" and not (folder / HDF5).exists()
    for key in counts:
        _count(counts, key, subject, folder / METADATA)
    with _reading(subject, folder / (HDF5 if lacks_rows else METADATA)):
        dataset = minari.MinariDataset(folder)
    return _without_false_jpeg(minari, dataset)


def _without_false_jpeg(minari: Any, dataset: Any) -> Any:
    """Minari takes images for JPEG if the metadata does not say, but its older ones are raw."""
    storage = dataset.storage
    if "jpeg_encoding" in storage.metadata or not len(dataset):
        return dataset
    spaces = dataset.observation_space, dataset.action_space
    raw = type(storage)(storage.data_path, *spaces, jpeg_encoding=False)

    def is_raw(_: str, space: Any, rows: Any) -> bool | None:
        return np.shape(rows)[1:] == space.shape if is_image(space) else None

    try:
        (episode,) = raw.get_episodes(dataset.episode_indices[:1].tolist())
        stored = episode["observations"], episode["actions"]
        found = jax.tree.leaves(conversions.map_space(is_raw, spaces, trees=[stored]))
    except Exception:  # JPEG bytes do not decode as arrays. Damage is named when it is read.
        return dataset
    return minari.MinariDataset(raw, dataset.episode_indices) if found and all(found) else dataset


class EpisodeFiles:
    """Reads episodes by id from the Minari `storage` of the data set `name`."""

    def __init__(self, storage: Any, name: str) -> None:
        self.storage, self.name = storage, name
        self.is_hdf5 = storage.FORMAT == "hdf5"
        self.metadata_path = storage.data_path / METADATA

    def subject(self, episode_id: int) -> str:
        """An episode as errors name it."""
        return f"episode {episode_id} of {self.name!r}"

    def written_before_0_6(self) -> bool:
        """Whether an older Minari made the data set, or may have."""
        return bool(re.match(r"\D*0\.[0-5]\b", self.storage.metadata.get("minari_version", "0.0")))

    def rows_path(self, episode_id: int) -> Path:
        return self.storage.data_path / (HDF5 if self.is_hdf5 else str(episode_id))

    def length_path(self, episode_id: int) -> Path:
        return self.rows_path(episode_id) / ("" if self.is_hdf5 else METADATA)

    def episodes(self, ids: np.ndarray) -> Iterator[dict[str, Any]]:
        """The episodes as Minari decodes them, one at a time."""
        return self._read(ids, self.storage.get_episodes, self.rows_path)

    def metadata(self, ids: np.ndarray) -> Iterator[dict[str, Any]]:
        """Each episode's own metadata."""
        return self._read(ids, self.storage.get_episode_metadata, self.length_path)

    def lengths(self, ids: np.ndarray) -> Iterator[int]:
        """Each episode's steps, by its own metadata."""
        for each, metadata in zip(ids, self.metadata(ids), strict=True):
            yield _count(metadata, "total_steps", self.subject(each), self.length_path(each))

    def _read(
        self, ids: np.ndarray, get: Callable[..., Iterable[Any]], path_of: Callable[[int], Path]
    ) -> Iterator[dict[str, Any]]:
        # Asked for several at once, Arrow storage can give one episode's rows another's id.
        size = _HDF5_EPISODES if self.is_hdf5 else 1
        for start in range(0, len(ids), size):
            group = ids[start : start + size].tolist()
            # The data set's metadata may be at fault too: it says which episodes exist.
            with _reading(self.subject(group[0]), path_of(group[0]), self.metadata_path):
                items = ({**item} for item in get(group))  # `**` refuses all but a mapping.
            for each in group:
                with _reading(self.subject(each), path_of(each), self.metadata_path):
                    if (item := next(items, None)) is None:
                        raise LookupError("no rows")
                yield item
            with _reading(self.subject(group[-1]), path_of(group[-1])):
                if next(items, None) is not None:
                    raise LookupError("more than one table of rows")


def _count(metadata: dict[str, Any], key: str, subject: str, path: Path) -> int:
    value = metadata.get(key)
    if not isinstance(value, int | np.integer) or not 0 <= value < 2**48:
        raise ValueError(mistake(subject, f"a count as its {key}", repr(value), damaged(path)))
    return int(value)


def _reading(subject: str, *paths: Path) -> AbstractContextManager[None]:
    return reporting_damage(subject, "files that Minari can read", damaged(*paths))
