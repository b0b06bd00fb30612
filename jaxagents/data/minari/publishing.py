"""Making a draft a data set, or a part of one. A kill at any point leaves what was stored."""

import json
import os
import shutil
import tempfile
import uuid
from pathlib import Path
from typing import Any

from jaxagents._core.optional import import_optional
from jaxagents.data.minari.draft import Draft, open_hdf5, remove_folders_from, require_room, sync
from jaxagents.data.minari.files import HDF5, METADATA

_LINKS = "linked_episodes"  # On an HDF5 file that we filled with links: how many it had then.
_LINK_BYTES = 2**9  # Several times what one takes.


def create(minari: Any, draft: Draft, root: Path, overwrite: bool) -> None:
    """Moves the draft into place, whole."""
    target = root / draft.dataset_id
    draft.finish(first_id=0)
    _create_namespaces(minari, root, draft.dataset_id, draft.folder)
    if overwrite and target.exists():
        _replace(target, draft.data.parent)
    else:
        draft.data.parent.rename(target)  # Fails if another writer got there first.


def append(draft: Draft, data: Path) -> None:
    """Adds the draft's episodes to the data set in `data`, and writes to none of its files.

    Readers take the episodes that the metadata counts. So the new ones are put in place first,
    and one rename of the metadata makes them all appear.
    """
    metadata = json.loads((data / METADATA).read_text())
    stored = metadata["total_episodes"]
    draft.finish(first_id=stored)
    added = json.loads((draft.data / METADATA).read_text())
    for key in ("total_episodes", "total_steps", "dataset_size"):
        metadata[key] = round(metadata.get(key, 0) + added[key], 1)
    staged = Path(tempfile.mkdtemp(dir=draft.folder))
    (staged / METADATA).write_text(json.dumps(metadata))
    if draft.storing.data_format == "hdf5":
        _link_episodes(draft, data, stored, staged)
    else:
        sync(staged)
        remove_folders_from(data, stored)  # What a killed writer left.
        for number in range(draft.episodes):
            # Linked, so that the draft stays whole until the end.
            source, target = draft.data / str(number), data / str(stored + number)
            shutil.copytree(source, target, copy_function=os.link)
    (staged / METADATA).replace(draft.data / METADATA).replace(data / METADATA)


def _link_episodes(draft: Draft, data: Path, stored: int, staged: Path) -> None:
    """HDF5 cannot be changed safely in place, so the main file becomes a list of links.

    The episodes stay in the files that they were written to, each now named `part-*.hdf5`.
    """
    link = import_optional("h5py", "Minari's HDF5 format").ExternalLink
    total, main = stored + draft.episodes, data / HDF5
    require_room(staged, f"data set {draft.dataset_id!r}", total * _LINK_BYTES + 2**16)
    new_part, old_part = (f"part-{uuid.uuid4().hex}.hdf5" for _ in range(2))
    parts = {new_part: draft.data / HDF5}
    with open_hdf5(main, "r") as old:
        if old.attrs.get(_LINKS) == len(old) == stored:
            shutil.copyfile(main, staged / HDF5)
        else:
            parts[old_part] = main
            with open_hdf5(staged / HDF5, "w") as index:
                index.attrs.update(old.attrs)
                for name in (f"episode_{number}" for number in range(stored)):
                    was = old.get(name, getlink=True)
                    index[name] = was if isinstance(was, link) else link(old_part, name)
    with open_hdf5(staged / HDF5, "a") as index:
        for number in range(draft.episodes):
            index[f"episode_{stored + number}"] = link(new_part, f"episode_{number}")
        index.attrs[_LINKS] = total
    sync(staged)
    with open_hdf5(staged / HDF5, "r") as index:  # h5py does not report every failed write.
        last = index.get(f"episode_{total - 1}", getlink=True)
        if len(index) != total or getattr(last, "filename", None) != new_part:
            raise OSError(
                f"The links of {draft.dataset_id!r} did not read back, so it is unchanged."
            )
    for name, path in parts.items():
        os.link(path, data / name)
    (staged / HDF5).replace(main)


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
