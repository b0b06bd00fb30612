"""A user's type checker keeps the type of a batch."""

from pathlib import Path

import pytest

PROGRAM = """
from typing import Any, assert_type

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents import ArrayDataset, Steps, dataset_iterator, get_next, minibatches
from jaxagents.data import DatasetIterator, stream_minari, to_minari


def use(key: jax.Array, steps: Steps, x: np.ndarray, flag: bool) -> None:
    assert_type(minibatches(key, steps, 2), Steps)
    assert_type(minibatches(key, x, 2), jax.Array)
    assert_type(minibatches(key, {"a": np.arange(4), "b": jnp.arange(4)}, 2), dict[str, jax.Array])
    assert_type(ArrayDataset(x, 2, shuffle_key=key), ArrayDataset[jax.Array])
    assert_type(ArrayDataset({"a": np.arange(4)}, 2), ArrayDataset[dict[str, jax.Array]])
    assert_type(ArrayDataset(steps, 2, drop_remainder=flag), ArrayDataset[Any])
    assert_type(get_next(dataset_iterator(ArrayDataset(steps, 2)))[1], Steps)
    padded = ArrayDataset(steps, 2, drop_remainder=False)
    assert_type(get_next(dataset_iterator(padded))[1], tuple[Steps, jax.Array])
    assert_type(dataset_iterator(stream_minari("a-v0", capacity=8)), DatasetIterator[Steps])
    assert_type(dataset_iterator([x]), DatasetIterator[jax.Array])
    assert_type(dataset_iterator(range(3)), DatasetIterator[jax.Array])
    to_minari(
        steps,
        "a-v0",
        observation_spec=None,
        action_spec=None,
        data_format="csv",  # type: ignore[arg-type]
    )
"""


def test_batches_keep_their_types(tmp_path, monkeypatch):
    api = pytest.importorskip("mypy.api")
    monkeypatch.chdir(Path(__file__).parents[2])  # Its settings make an unused ignore an error.
    (tmp_path / "user.py").write_text(PROGRAM)
    report, _, status = api.run([str(tmp_path / "user.py")])
    assert status == 0, report
