"""Opening a Minari data set's files, with errors that name the data set and the file."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxagents._core.errors import mistake
from jaxagents._core.optional import import_optional
from jaxagents.data.minari.spaces import PACKAGE
from jaxagents.history.fields import Fields

METADATA = "metadata.json"
_HDF5 = "main_data.hdf5"
# Opening an HDF5 file is slow, and keeping it open grows its cache.
_HDF5_EPISODES = 64


def episode_name(name: str, episode_id: int) -> str:
    """An episode as errors name it."""
    return f"episode {episode_id} of {name!r}"


def damaged(*paths: Path) -> str:
    """The repair for files that are unreadable, or that disagree with the rest."""
    listed = " and ".join(map(str, paths))
    return f"Check {listed}. If the data set is damaged, delete it and record or fetch it again."


def length_file(storage: Any, episode_id: int) -> Path:
    """The file that holds an episode's own metadata."""
    rows = _rows_path(storage, episode_id)
    return rows if storage.FORMAT == "hdf5" else rows / METADATA


def open_dataset(dataset: Any, purpose: str) -> Any:
    """A `MinariDataset` from itself or from the id of a local one."""
    minari = import_optional("minari", purpose, PACKAGE)
    if isinstance(dataset, minari.MinariDataset):
        return dataset
    if not isinstance(dataset, str):
        fix = "To read a folder, pass minari.MinariDataset(folder / 'data')."
        found = type(dataset).__name__
        raise TypeError(mistake("dataset", "a MinariDataset or its id", found, fix))
    folder = minari.storage.get_dataset_path(dataset) / "data"
    if not folder.exists():
        found = f"none named {dataset!r} in {minari.storage.get_dataset_path()}"
        fix = "Check the id and MINARI_DATASETS_PATH, or fetch it with minari.download_dataset."
        raise ValueError(mistake("dataset", "a local data set", found, fix))
    subject = f"data set {dataset!r}"
    with _reading(subject, folder / METADATA):
        metadata = minari.dataset.minari_storage.MinariStorage.read_raw_metadata(folder)
        counts = {key: metadata[key] for key in ("total_episodes", "total_steps")}
        lacks_rows = metadata["data_format"] == "hdf5" and not (folder / _HDF5).exists()
    for key, count in counts.items():
        _count(count, key, subject, folder / METADATA)
    with _reading(subject, folder / (_HDF5 if lacks_rows else METADATA)):
        return minari.MinariDataset(folder)


def read_episodes(storage: Any, name: str, ids: np.ndarray) -> Iterator[Fields]:
    """The episodes with these ids as Minari decodes them, one at a time."""
    return _fetch(storage, name, ids, storage.get_episodes, _rows_path)


def read_metadata(storage: Any, name: str, ids: np.ndarray) -> Iterator[Fields]:
    """Each episode's own metadata."""

    def get(group: list[int]) -> Iterator[Fields]:
        return ({**each} for each in storage.get_episode_metadata(group))  # Only a dict passes.

    return _fetch(storage, name, ids, get, length_file)


def read_lengths(storage: Any, name: str, ids: np.ndarray) -> Iterator[int]:
    """Each episode's steps, by its own metadata."""
    for each, metadata in zip(ids, read_metadata(storage, name, ids), strict=True):
        subject, path = episode_name(name, each), length_file(storage, each)
        yield _count(metadata.get("total_steps"), "total_steps", subject, path)


def _rows_path(storage: Any, episode_id: int) -> Path:
    return storage.data_path / (_HDF5 if storage.FORMAT == "hdf5" else str(episode_id))


def _count(value: Any, key: str, subject: str, path: Path) -> int:
    if not isinstance(value, int | np.integer) or not 0 <= value < 2**48:
        raise ValueError(mistake(subject, f"a count as its {key}", repr(value), damaged(path)))
    return int(value)


def _fetch(
    storage: Any,
    name: str,
    ids: np.ndarray,
    get: Callable[[list[int]], Iterable[Fields]],
    path_of: Callable[[Any, int], Path],
) -> Iterator[Fields]:
    # Asked for several at once, Arrow storage can give one episode's rows another's id.
    size = _HDF5_EPISODES if storage.FORMAT == "hdf5" else 1
    described = storage.data_path / METADATA  # It says which episodes exist, and how to decode.
    for start in range(0, len(ids), size):
        group = ids[start : start + size].tolist()
        with _reading(episode_name(name, group[0]), path_of(storage, group[0]), described):
            items = iter(get(group))
        for each in group:
            with _reading(episode_name(name, each), path_of(storage, each), described):
                if (item := next(items, None)) is None:
                    raise LookupError("no rows")
            yield item
        with _reading(episode_name(name, group[-1]), path_of(storage, group[-1])):
            if next(items, None) is not None:
                raise LookupError("more than one table of rows")


@contextlib.contextmanager
def _reading(subject: str, *paths: Path) -> Iterator[None]:
    try:
        yield
    except ImportError:
        raise
    except Exception as error:  # Minari checks little, so damage can surface as any error.
        found = f"{type(error).__name__}: {str(error).rstrip('.')}"
        expected = "files that Minari can read"
        raise ValueError(mistake(subject, expected, found, damaged(*paths))) from error
