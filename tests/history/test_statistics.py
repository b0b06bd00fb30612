import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxagents as ja
from tests.oracles import random_steps

PADDED, VALID = jnp.array([1, 2, 3, 6, np.nan, 9]), jnp.arange(6) < 4


def test_padding_is_left_out():
    assert ja.masked_mean(PADDED, VALID) == 3
    expected = np.array([-2, -1, 0, 3, 0, 0]) / 3.5**0.5
    chex.assert_trees_all_close(ja.standardize(PADDED, VALID), expected, atol=1e-6)
    moments = ja.RunningMoments.init(0.0).update(PADDED, VALID)
    assert (moments.count, moments.mean, moments.variance) == (4, 3, 3.5)
    value, grad = jax.value_and_grad(ja.masked_mean)(jnp.array([1, 2, np.nan]), jnp.arange(3) < 2)
    assert (value, grad.tolist()) == (1.5, [0.5, 0.5, 0])


@pytest.mark.parametrize("count", [0, 1, 4])
def test_few_rows_stay_finite(count):
    valid = jnp.arange(6) < count

    def everything(x):
        moments = ja.RunningMoments.init(0.0).update(x, valid)
        return (
            ja.masked_mean(x, valid)
            + (ja.standardize(x, valid) ** 3).sum()
            + moments.normalize(1.0)
        )

    chex.assert_tree_all_finite(jax.value_and_grad(everything)(PADDED))


def test_a_constant_standardizes_to_zero():
    assert abs(ja.standardize(jnp.full(1001, 1234.567), jnp.ones(1001, bool))).max() < 1e-3


def test_narrow_types_sum_in_float32():
    assert ja.masked_mean(jnp.ones(1001, jnp.bfloat16), np.ones(1001, bool)) == 1
    assert ja.masked_mean(np.full(9, 200, np.uint8), np.ones(9, bool)) == 200


def test_running_moments_equal_numpy(x64):
    rng = np.random.default_rng(0)
    data = {
        "far": rng.normal(1e4, 1, (20, 8, 3, 2)),
        "pixel": rng.integers(256, size=(20, 8, 3), dtype=np.uint8),
    }
    valid = rng.random((20, 8, 3)) < 0.7
    valid[[0, 5]] = False
    moments = ja.RunningMoments.init(jax.tree.map(lambda x: x[0, 0, 0], data))
    moments, _ = jax.lax.scan(lambda m, x: (m.update(*x), None), moments, (data, valid))
    for name, x in data.items():
        mean, variance = x[valid].mean(0), x[valid].var(0)
        np.testing.assert_allclose(moments.mean[name], mean, rtol=1e-6)
        np.testing.assert_allclose(moments.variance[name], variance, rtol=1e-3)
        np.testing.assert_allclose(
            moments.normalize(data)[name], (x - mean) / variance**0.5, atol=1e-2
        )


def test_shapes_are_never_broadcast():
    moments = ja.RunningMoments.init({"x": np.zeros(3)})
    with pytest.raises(ValueError, match=r"x\['x'\].*\(5, 3\)"):
        moments.normalize({"x": np.zeros((5, 1))})
    with pytest.raises(ValueError, match="valid"):
        moments.update({"x": np.zeros((5, 5, 3))}, np.ones(5, bool))
    with pytest.raises(ValueError, match="like valid"):
        ja.masked_mean(np.zeros(5), np.ones((5, 1), bool))


def test_an_episode_is_reported_once_across_rollouts():
    tracker, first = ja.EpisodeTracker.init(1).update(ja.Steps(None, None, [[1], [2]], [[0], [0]]))
    _, second = tracker.update(ja.Steps(None, None, [[3]], [[1]]))
    assert not first.valid.any()
    assert [x.item() for x in second] == [6, 3, True]


@pytest.mark.parametrize("first", [None, 0.15])
def test_the_tracker_equals_a_loop(first, x64):
    steps = random_steps(0, (60, 4), first=first)
    s = jax.device_get(steps)
    expected = np.zeros((3, 60, 4))
    for lane in range(4):
        rewards, whole = [], first is None
        for t in np.flatnonzero(s.valid[:, lane]):
            if first and s.is_first[t, lane]:
                rewards, whole = [], True
            rewards.append(s.reward[t, lane])
            if s.terminated[t, lane] or s.truncated[t, lane]:
                expected[:, t, lane] = (sum(rewards), len(rewards), 1) if whole else 0
                rewards, whole = [], True
    rollouts = jax.tree.map(lambda x: x.reshape(12, 5, *x.shape[1:]), steps)
    _, found = jax.lax.scan(ja.EpisodeTracker.update, ja.EpisodeTracker.init(4), rollouts)
    np.testing.assert_allclose(np.reshape(found, expected.shape), expected, atol=1e-5)


def test_the_tracker_refuses_other_lanes():
    with pytest.raises(ValueError, match=r"\[T, 4\]"):
        ja.EpisodeTracker.init(4).update(random_steps(0, (4,)))
