import collections
import math

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxagents import Steps
from jaxagents._core.devices import dispatch
from jaxagents.data import minibatches
from jaxagents.data.iterators import shuffling

KEY = jax.random.key(0)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_every_row_appears_once_and_leaves_stay_aligned(axis):
    x = np.random.default_rng(axis).normal(size=(6, 12, 3, 2)).astype(np.float16)
    ids = np.indices(x.shape[:3])[axis]
    batches = minibatches(KEY, {"x": x, "ids": ids}, 3, axis=axis)
    rows = np.moveaxis(batches["ids"], axis + 1, 1)[:, :, 0, 0]
    assert sorted(rows.ravel()) == list(range(x.shape[axis]))
    expected = np.stack([np.take(x, part, axis) for part in rows])
    chex.assert_trees_all_equal(batches["x"], expected, strict=True)


@pytest.fixture(params=["cpu", "accelerator"])
def shuffled(request, monkeypatch):
    """Shuffles `range(size)` with the algorithm for each platform, whatever this one is."""
    if request.param == "cpu":
        request.getfixturevalue("on_cpu")
        return lambda key, size: minibatches(key, jnp.arange(size), 1)[0]
    monkeypatch.setattr(shuffling, "dispatch", lambda _, *args: dispatch("parallel", *args))
    return shuffling.permutation  # Not jitted, so no cached program is reused or left behind.


def test_all_orders_are_equally_likely(shuffled):
    draws = 12_000
    orders = jax.vmap(lambda key: shuffled(key, 4))(jax.random.split(KEY, draws))
    counts = collections.Counter(map(tuple, orders.tolist()))
    expected = draws / math.factorial(4)
    assert len(counts) == 24
    # The 99.9th percentile of chi-squared with 23 degrees of freedom.
    assert sum((count - expected) ** 2 / expected for count in counts.values()) < 49.7


def test_a_long_shuffle_is_a_permutation_unrelated_to_position(shuffled):
    size = 300_000
    order = np.asarray(shuffled(KEY, size))
    np.testing.assert_array_equal(np.sort(order), np.arange(size))
    assert abs(np.corrcoef(order, np.arange(size))[0, 1]) < 4 / size**0.5


def test_transforms_and_raw_keys_agree():
    x, keys = jnp.arange(8.0), jax.random.split(KEY, 2)
    eager = jnp.stack([minibatches(key, x, 2) for key in keys])
    assert (eager[0] != eager[1]).any()
    chex.assert_trees_all_equal(jax.vmap(lambda key: minibatches(key, x, 2))(keys), eager)
    chex.assert_trees_all_equal(minibatches(jax.random.key_data(keys[0]), x, 2), eager[0])

    def loss(x):
        return jax.lax.map(lambda key: minibatches(key, x, 2) ** 2, keys).sum()

    chex.assert_trees_all_close(jax.grad(loss)(x), 4 * x)


def test_only_accelerators_sort():
    traced = jax.jit(lambda key: minibatches(key, jnp.arange(8), 2)).trace(KEY)
    for platform in ("cpu", "cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert ("stablehlo.sort" in text) == (platform != "cpu")


def test_empty_arrays_and_keys_as_data():
    assert minibatches(KEY, np.zeros((0, 3)), 2).shape == (2, 0, 3)
    batches = minibatches(KEY, (np.zeros((4, 0)), jax.random.split(KEY, 4)), 2)
    assert [leaf.shape for leaf in batches] == [(2, 2, 0), (2, 2)]


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ((KEY, np.zeros(7), 2), ValueError, "a divisor of the 7 rows"),
        ((KEY, np.zeros(4), 0), ValueError, "at least 1"),
        ((KEY, {"a": np.zeros(4), "b": np.zeros(6)}, 2), ValueError, r"tree\['b'\].*4 rows"),
        ((KEY, [1, 2], 2), ValueError, r"tree\[0\].*stack"),
        ((KEY, np.array([2**40]), 1), ValueError, "fit int32"),
        ((0, np.zeros(4), 2), TypeError, "key: expected a random key"),
        ((jax.random.split(KEY), np.zeros(4), 2), ValueError, "one key"),
    ],
)
def test_mistakes_are_named(args, error, message):
    with pytest.raises(error, match=message):
        minibatches(*args)


def test_each_part_of_the_tree_may_have_its_own_axis():
    lane = np.arange(6)
    steps = Steps(np.tile(lane, (6, 1)), None, np.zeros((6, 6)), np.eye(6, dtype=bool))
    tree = {"steps": steps, "carry": (np.outer(lane, [1, 1, 1]), lane), "nothing": None}
    found = minibatches(KEY, tree, 2, axis={"steps": 1, "carry": 0, "nothing": 0})
    order = minibatches(KEY, lane, 2)
    chex.assert_trees_all_equal(found["steps"], minibatches(KEY, steps, 2, axis=1))
    chex.assert_trees_all_equal(found["carry"], (jnp.stack([order] * 3, -1), order))
    chex.assert_trees_all_equal(found["steps"].observation[:, 0], order)


@pytest.mark.parametrize(
    ("axis", "error", "message"),
    [
        ((0, 0), ValueError, r"tree\[1\].*4 rows along axis 0"),
        ((1, 2), ValueError, r"tree\[1\].*an axis 2"),
        ((1, 0, 0), ValueError, "prefix of tree"),
        ((1, None), ValueError, "prefix of tree"),
        ((1, -1), ValueError, r"axis\[1\].*at least 0"),
        (None, TypeError, "axis: expected an int"),
    ],
)
def test_a_wrong_prefix_is_named(axis, error, message):
    with pytest.raises(error, match=message):
        minibatches(KEY, (np.zeros((4, 6)), np.zeros((6, 3))), 2, axis=axis)


@pytest.mark.parametrize(("axis", "batch_dims"), [(0, 2), (1, 2), (0, 3)])
def test_merged_axes_are_shuffled_as_one(axis, batch_dims):
    x = np.random.default_rng(0).normal(size=(2, 3, 4, 5)).astype(np.float32)
    cells = list(np.ndindex(x.shape[axis : axis + batch_dims]))
    order = np.asarray(minibatches(KEY, np.arange(len(cells)), 2))
    before = (slice(None),) * axis
    expected = np.stack([np.stack([x[before + cells[i]] for i in part], axis) for part in order])
    found = minibatches(KEY, x, 2, axis=axis, batch_dims=batch_dims)
    chex.assert_trees_all_equal(found, expected, strict=True)


def test_each_leaf_merges_from_its_own_axis():
    x = np.arange(12).reshape(3, 4)
    rows, pairs = minibatches(KEY, (x, np.stack([x, -x])), 2, axis=(0, 1), batch_dims=2)
    assert sorted(rows.ravel().tolist()) == list(range(12))
    chex.assert_trees_all_equal(pairs, jnp.stack([rows, -rows], 1))


@pytest.mark.parametrize(
    ("shape", "count", "batch_dims", "error", "message"),
    [
        ((6, 4), 2, 2, ValueError, r"tree\['b'\].*4 by 6 rows.*like tree\['a'\].*\(6, 4\)"),
        ((24,), 2, 2, ValueError, r"tree\['b'\].*an axis 1"),
        ((4, 6), 5, 2, ValueError, "a divisor of the 24 rows"),
        ((4, 6), 2, 0, ValueError, "batch_dims: expected at least 1"),
        ((4, 6), 2, 2.0, TypeError, "batch_dims: expected an int"),
    ],
)
def test_axes_that_cannot_merge_are_named(shape, count, batch_dims, error, message):
    tree = {"a": np.zeros((4, 6)), "b": np.zeros(shape)}
    with pytest.raises(error, match=message):
        minibatches(KEY, tree, count, batch_dims=batch_dims)
