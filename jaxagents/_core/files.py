"""Replacing a file so that a kill leaves the old one whole, and naming one that is damaged."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO

from jaxagents._core.errors import mistake


@contextlib.contextmanager
def replacing(path: Path, draft_name: str) -> Iterator[IO[bytes]]:
    """A new file beside `path`, which takes its place once all of it is on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(draft_name)
    # A private file stays private, even on a disk that refuses `chmod`.
    mode = path.stat().st_mode & 0o777 if path.exists() else 0o666
    try:
        with open(draft, "xb", opener=partial(os.open, mode=mode)) as file:
            with contextlib.suppress(OSError):
                shutil.copymode(path, draft)  # The umask may have taken some of its bits.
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
