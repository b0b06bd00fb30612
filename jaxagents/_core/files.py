"""Replacing a file, so that a failure or a kill leaves the old one whole."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO


@contextlib.contextmanager
def replacing(path: Path, draft_name: str) -> Iterator[IO[bytes]]:
    """A new file beside `path`, which takes its place once all of it is on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(draft_name)
    try:
        with open(draft, "xb") as file:
            if path.exists():  # A private file stays private.
                shutil.copymode(path, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
