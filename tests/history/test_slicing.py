import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxagents as ja
from tests.oracles import random_steps

STEPS = random_steps(0, (12, 5), end=0.15, reward_shape=(2,))


def rows_of(steps):
    """Padding holds NaN, which NumPy's assertions take as equal."""
    names = ("observation", "action", "reward", "terminated", "truncated", "valid", "is_first")
    return [np.asarray(getattr(steps, name)) for name in names]


@pytest.mark.parametrize(
    "index",
    [
        np.s_[3:9],
        np.s_[-4:],
        np.s_[5:5],
        np.s_[:, 1:4],
        np.s_[:, ::-2],
        np.s_[3:9, 2],
        np.s_[3:9, [4, 0, -1]],
        np.s_[:, np.array([True, False, True, False, False])],
    ],
)
def test_a_slice_is_that_of_each_field_and_keeps_is_first(index):
    for found in (jax.jit(lambda s: s[index])(STEPS), jax.device_get(STEPS)[index]):
        assert type(found) is ja.Steps and found.shape == np.zeros((12, 5))[index].shape
        np.testing.assert_equal(rows_of(found), [x[index] for x in rows_of(STEPS)])


def test_a_slice_in_mid_episode_is_no_start():
    steps = ja.Steps(None, None, [1, 2, 3, 4], [0, 0, 1, 0])
    assert steps[1:].is_first.tolist() == [0, 0, 1]
    assert steps[1:][1:].is_first.tolist() == [0, 1]


def test_choosing_lanes_keeps_the_structure():
    chex.assert_trees_all_equal_structs(STEPS[:, :2], STEPS)


def test_a_traced_lane_that_does_not_exist_is_padding():
    found = jax.jit(lambda s, lanes: s[:, lanes])(STEPS, jnp.array([4, -5, 5, -6]))
    np.testing.assert_equal(rows_of(found[:, :2]), rows_of(STEPS[:, [4, 0]]))
    assert not any(x.any() for x in rows_of(found[:, 2:]))
    one = jax.jit(lambda s, lane: s[:, lane])(STEPS, 3)
    np.testing.assert_equal(rows_of(one), rows_of(STEPS[:, 3]))


def test_a_slice_of_lanes_is_plain_steps():
    lanes = ja.to_lanes(ja.Steps.from_flat(None, None, np.arange(6), lengths=[1, 3, 2]), length=3)
    assert type(lanes[1:]) is ja.Steps and lanes[1:, 1].reward.tolist() == [5, 0]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda s: s[::2], ValueError, "consecutive rows.*stride of 2"),
        (lambda s: s[::-1], ValueError, "stride of -1"),
        (lambda s: s[3], TypeError, r"slice of time.*t : t \+ 1"),
        (lambda s: s[np.arange(3)], TypeError, "slice of time"),
        (lambda s: s[:, :, 0], ValueError, "3 indices"),
        (lambda s: s[:, 0][:, 0], ValueError, "one lane.*2 indices"),
        (lambda s: s[:, 5], ValueError, "5 lanes, found 5"),
        (lambda s: s[:, [0, -6]], ValueError, "5 lanes, found -6"),
        (lambda s: s[:, None], TypeError, "lanes.*None"),
        (lambda s: s[:, [True, False]], TypeError, r"flag a lane.*bool\[2\]"),
        (lambda s: s[:, [[0]]], TypeError, r"int32\[1, 1\]"),
        (lambda s: jax.jit(lambda t: s[t:])(1), TypeError, "static"),
        (lambda s: jax.jit(lambda x: s[:, x])(np.ones(5, bool)), TypeError, "concrete flags"),
        (list, TypeError, "not iterable"),
        (ja.dataset_iterator, TypeError, r"Steps.*ArrayDataset\(tree"),
    ],
)
def test_bad_indices_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(STEPS)
