"""Minari data sets as `Steps`: whole, or a chunk at a time."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np

from jaxagents._core.errors import mistake, static_int
from jaxagents._core.optional import import_optional
from jaxagents.data.iterators.base import never_cut_short
from jaxagents.data.minari.episodes import EpisodeReader
from jaxagents.history.steps import Steps, from_fields

if TYPE_CHECKING:
    from minari import MinariDataset

_QUIET_SECONDS = 2.0  # A shorter load shows no progress bar.


def from_minari(
    dataset: MinariDataset | str,
    *,
    info: bool | Sequence[str] = False,
    observation_keys: Sequence[str] | None = None,
) -> Steps:
    """Loads a Minari data set as steps, episode after episode. Host only.

    The flags are taken as stored, and an episode that did not terminate is marked truncated. `Dict`
    and `Tuple` spaces give dicts and tuples. Values take JAX's dtypes, so float64 is exact under
    x64 and rounded to float32 otherwise. Images that were stored as JPEG, as Minari's own tools do
    by default, load as decoded. NaN rewards are kept, with a warning.

    It takes linear time and compiles nothing. A progress bar appears after two seconds, unless
    `TQDM_DISABLE=1` is set. Minari keeps no checksums, so damage goes unnoticed if the files still
    decode. Arrow and Parquet episodes of over 32,767 steps load only if Minari 0.6 or later both
    wrote and reads them.

    Args:
        dataset: A `MinariDataset`, filtered or split if you like, or the id of a local one.
            Nothing is downloaded.
        info: Loads each step's info: all of it if True, or else these keys. The reset's info is
            left out. Every episode must have the first one's keys and shapes.
        observation_keys: Loads only these keys of a `Dict` observation, to leave out text or
            images.

    Returns:
        `[N]` steps on the device, with `next_observation` and `is_first`.

    Raises:
        ValueError: A file is missing or damaged, a space is not numeric, or an episode is faulty:
            it disagrees with its metadata or its spaces, has an end flag before its last step, or
            holds a value that its dtype cannot. The error names the file or the episode.
    """
    episodes = EpisodeReader(dataset, "from_minari", info, observation_keys)
    tqdm = import_optional("tqdm", "from_minari").tqdm
    count = len(episodes.ids)
    with tqdm(desc=episodes.files.name, total=count, unit="episode", delay=_QUIET_SECONDS) as bar:
        fields = episodes.read(0, count, int(episodes.lengths.sum()), bar.update)
    # Nobody else holds these arrays, so they need not be copied as `Steps` would.
    return Steps(**jax.device_put(fields))


def stream_minari(
    dataset: MinariDataset | str,
    *,
    capacity: int,
    info: bool | Sequence[str] = False,
    observation_keys: Sequence[str] | None = None,
) -> Iterable[Steps]:
    """Reads a Minari data set of any size, in chunks of whole episodes. Host only.

    Each chunk holds as many of the next episodes as fit, as `from_minari` would give them, and then
    invalid rows of zeros. So one compilation serves all chunks. An episode is checked when its
    chunk is read. Memory holds that chunk, and a few integers for each episode.

    Args:
        dataset: A `MinariDataset`, or the id of a local one. Episodes come in the order that its
            `episode_indices` have now.
        capacity: The rows in a chunk: at least the length of the longest episode.
        info: As for `from_minari`.
        observation_keys: As for `from_minari`.

    Returns:
        An iterable of `[capacity]` steps with NumPy leaves. `len` counts the chunks. Every loop
        over it, or `dataset_iterator` of it, is a new pass.

    Raises:
        ValueError: An episode is longer than `capacity`, or as for `from_minari`.
    """
    capacity = static_int(capacity, "capacity", minimum=1)
    return _Chunks(EpisodeReader(dataset, "stream_minari", info, observation_keys), capacity)


class _Chunks:
    """Chunks that can be looped over again. A generator would be empty in the second epoch."""

    def __init__(self, episodes: EpisodeReader, capacity: int) -> None:
        if episodes.lengths.max(initial=0) > capacity:
            longest = np.argmax(episodes.lengths)
            subject = episodes.files.subject(episodes.ids[longest])
            expected = f"room for the {episodes.lengths[longest]} steps of {subject}"
            fix = "Raise it: episodes stay whole."
            raise ValueError(mistake("capacity", expected, capacity, fix))
        self._episodes, self._capacity, self._cuts = episodes, capacity, [0]
        ends = np.cumsum(episodes.lengths)
        while (start := self._cuts[-1]) < len(ends):
            limit = ends[start] - episodes.lengths[start] + capacity
            self._cuts.append(int(np.searchsorted(ends, limit, "right")))

    def __len__(self) -> int:
        return len(self._cuts) - 1

    def __iter__(self) -> Iterator[Steps]:
        cuts = itertools.pairwise(self._cuts)
        rows = (self._episodes.read(start, stop, self._capacity) for start, stop in cuts)
        # Left on the host: compiled code reads this in a callback, which must not call JAX.
        return never_cut_short(map(from_fields, rows))
