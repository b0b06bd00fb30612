"""Replacing a file so that a kill leaves the old one whole, and naming one that is damaged."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from jaxagents._core.errors import mistake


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


@contextlib.contextmanager
def reporting_damage(subject: str, expected: str, fix: str, found: str = "") -> Iterator[None]:
    """Words any error from a library's reader as a `mistake`: damage can surface as any kind."""
    try:
        yield
    except ImportError:
        raise
    except Exception as error:
        found += f"{type(error).__name__}: {str(error).rstrip('.')}"
        raise ValueError(mistake(subject, expected, found, fix)) from error
