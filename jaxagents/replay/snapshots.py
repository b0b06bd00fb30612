"""A `HostReplay` in one file: a ZIP archive with its settings, and each array's bytes.

ZIP keeps a checksum of every member, and both directions go a piece at a time.
"""

import contextlib
import dataclasses
import errno
import glob
import json
import os
import uuid
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from jaxagents._core.chunks import chunks
from jaxagents._core.errors import mistake, named_leaves
from jaxagents._core.files import replacing, reporting_damage
from jaxagents.replay.buffer import ReplayBuffer
from jaxagents.replay.index import ReplayState

_FORMAT = 3
_CONTENTS = "contents.json"
_SALT = uuid.uuid4().int % 2**32


@contextlib.contextmanager
def created(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """The file to write a snapshot to. It takes the place of `path` only if all goes well."""
    path = Path(path).resolve()
    if path.is_dir():
        fix = "A snapshot is one file, so name one in that folder."
        raise IsADirectoryError(mistake("path", "a file's", f"the folder {path}", fix))
    # The id alone would not do, since a container reuses ids. Nor would the salt: a fork keeps it.
    process = f"{_SALT ^ os.getpid():08x}"
    try:
        for other in path.parent.glob(f".{glob.escape(path.name)}.{'?' * 16}.partial"):
            if process not in other.name:  # A process that was killed left it.
                other.unlink(missing_ok=True)
        with replacing(path, f".{path.name}.{process}{uuid.uuid4().hex[:8]}.partial") as file:
            yield file
    except OSError as error:
        message = f"HostReplay could not save to {path}: {error.strerror}. "
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            message += "A new snapshot needs room beside the old one. "
        raise OSError(error.errno, f"{message}What was there is unchanged.") from error


def write(file: IO[bytes], buffer: ReplayBuffer, state: ReplayState) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(_CONTENTS, json.dumps(_contents(buffer, state), indent=1))
        for name, x in named_leaves(state, "state"):
            with archive.open(name, "w", force_zip64=True) as member:
                member.writelines(piece.data for piece in _pieces(x))


@contextlib.contextmanager
def opened(
    path: str | os.PathLike[str], buffer: ReplayBuffer, state: ReplayState
) -> Iterator[zipfile.ZipFile]:
    """The snapshot, once all of it is known to be whole and to fit `state`."""
    if Path(path).is_dir():
        fix = "For a checkpoint of Orbax, set replay.state = ja.restore(path, replay.state)."
        raise IsADirectoryError(mistake("path", "a file from save", f"the folder {path}", fix))
    with open(path, "rb") as file:
        with _reading(path):
            archive = zipfile.ZipFile(file)
            found = dict(json.loads(archive.read(_CONTENTS)))
        due = _contents(buffer, state)
        for name in due | found:
            if due.get(name) != found.get(name):
                fix = "Restore it into a replay like the one that saved it. To change the settings"
                fix += ", then call other.load(replay.to_steps())."
                expected = f"{due.get(name)}, as in this replay"
                raise ValueError(mistake(name, expected, f"{found.get(name)} in {path}", fix))
        with _reading(path):
            for name, x in named_leaves(state, "state"):
                if archive.getinfo(name).file_size != x.nbytes:
                    raise zipfile.BadZipFile(f"{name} has the wrong size")
            if spoilt := archive.testzip():
                raise zipfile.BadZipFile(f"{spoilt} fails its checksum")
        yield archive


def read(archive: zipfile.ZipFile, state: ReplayState) -> None:
    for name, x in named_leaves(state, "state"):
        with archive.open(name) as member:
            for piece in _pieces(x):
                piece[:] = np.frombuffer(member.read(len(piece)), np.uint8)


def _pieces(x: np.ndarray) -> Iterator[np.ndarray]:
    """Views that cover the bytes of a contiguous array, in order."""
    whole = x.reshape(-1).view(np.uint8)
    return (whole[rows] for rows in chunks(whole, len(whole)))


def _contents(buffer: ReplayBuffer, state: ReplayState) -> dict[str, Any]:
    arrays = {name: f"{x.dtype}{list(x.shape)}" for name, x in named_leaves(state, "state")}
    return {"format": _FORMAT, **dataclasses.asdict(buffer), **arrays}


def _reading(path: str | os.PathLike[str]) -> contextlib.AbstractContextManager[None]:
    found = f"a damaged or other file at {path}, which gave "
    return reporting_damage("path", "a snapshot from save", "The replay is unchanged.", found)
