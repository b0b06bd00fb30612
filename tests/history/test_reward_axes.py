"""Rewards with further axes. The law: each entry's result is that of running it alone."""

import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxagents as ja
from tests.oracles import random_steps

STEPS = random_steps(0, (12, 5), reward_shape=(2, 3))


def build(flags, reward, **options):
    return ja.Steps(None, None, np.zeros(reward), np.zeros(flags, bool), **options)


@pytest.mark.parametrize(
    ("flags", "reward", "reward_axes"),
    [
        ((4, 3), (4, 3, 2), None),
        ((4, 3), (4, 3, 2, 1), None),
        ((4, 3), (4, 3, 1), 1),
        ((4,), (4, 2), 1),
        ((), (2, 3), 2),
        ((4,), (4,), 0),
    ],
)
def test_the_flags_give_the_shape(flags, reward, reward_axes):
    steps = build(flags, reward, reward_axes=reward_axes)
    assert steps.shape == steps.valid.shape == flags and steps.reward.shape == reward
    assert jax.tree.structure(steps) == jax.tree.structure(build(flags, flags))
    changed = pickle.loads(pickle.dumps(steps)).replace(reward=np.ones(reward), info=steps.valid)
    assert changed.reward.all() and changed.replace(extras=None).shape == flags
    assert changed.replace(reward=np.ones(flags)).reward.shape == flags


@pytest.mark.parametrize(
    ("flags", "reward", "reward_axes", "message"),
    [
        ((4,), (4, 3), None, r"reward.*\(4, 3\).*lanes.*reward_axes=1"),
        ((), (4,), None, "reward_axes=1"),
        ((4, 3), (4, 3, 1), None, "Drop the last axis"),
        ((3,), (4, 3), 1, r"reward.*\(3,\), like terminated"),
        ((4, 3), (4,), None, r"reward.*\(4, 3\), like terminated"),
        ((4, 3), (4, 3, 2), 0, "reward_axes=0"),
        ((4,), (4, 3), 2, "reward_axes=2"),
        ((4, 3, 2), (4, 3, 2), None, "terminated.*whole environment"),
    ],
)
def test_axes_that_may_be_a_mistake_are_refused(flags, reward, reward_axes, message):
    with pytest.raises(ValueError, match=message):
        build(flags, reward, reward_axes=reward_axes)
    if len(flags) < 3:
        with pytest.raises(ValueError, match=message):
            build(flags, flags).replace(reward=np.zeros(reward), reward_axes=reward_axes)


def test_rows_with_reward_axes_stack_in_a_scan():
    def body(_, t):
        reward = jnp.full((3, 2), t)
        return None, ja.Steps(None, None, reward, reward[:, 0] == 1, reward_axes=1)

    steps = jax.lax.scan(body, None, jnp.arange(4))[1]
    chex.assert_shape([steps.is_first, steps.position], (4, 3))
    assert steps.flatten().reward[:, 1].tolist() == [0, 1, 2, 3] * 3
    assert steps.with_successors().shape == (4, 3)


def test_episodes_keep_their_reward_axes():
    lanes = [STEPS[:, 0], STEPS[:, 1]]
    joined = ja.Steps.from_episodes(lanes, capacity=30)
    assert joined.shape == (30,) and not joined.reward[24:].any()
    np.testing.assert_array_equal(joined.reward[:24], STEPS.flatten().reward[:24])
    with pytest.raises(ValueError, match=r"episode 1.*reward.*\[2, 3\]"):
        ja.Steps.from_episodes([lanes[0], lanes[1].replace(reward=np.zeros(12))])


def assert_each_entry_as_alone(use, steps=STEPS):
    """`use(steps)` gives arrays that end in the reward's axes, or do not depend on the reward."""
    use = jax.jit(use)
    together = use(steps)
    for entry in np.ndindex(2, 3):
        alone = use(steps.replace(reward=np.asarray(steps.reward)[(..., *entry)]))
        for found, due in zip(jax.tree.leaves(together), jax.tree.leaves(alone), strict=True):
            found = np.asarray(found)
            found = found[(..., *entry)] if found.ndim > due.ndim else found
            np.testing.assert_allclose(found, due, rtol=1e-5, atol=1e-6, strict=True)


@pytest.mark.parametrize(("method", "lanes"), [("sequential", 5), ("parallel", 1)])
def test_packing(method, lanes):
    def use(steps):
        history = ja.pack_history(steps, 0.9, next_values=2 * steps.reward, method=method)
        return jax.tree.leaves(history), history.unpack(history.returns)

    assert_each_entry_as_alone(use, STEPS[:, :lanes])


def test_lanes():
    lanes, alone = (ja.to_lanes(s, length=12) for s in (STEPS, STEPS.replace(reward=STEPS.action)))
    assert lanes.shape == alone.shape
    np.testing.assert_array_equal(lanes.reward, alone.pack(STEPS.reward))
    assert lanes.replace(reward=lanes.reward[..., 0]).unpack(lanes.reward).shape == (12, 5, 2, 3)
    with pytest.raises(ValueError, match="from row 1 of lane 1"):
        valid = np.array([[0, 0], [0, 1], [0, 1]])
        ja.to_lanes(build((3, 2), (3, 2, 4), valid=valid), length=1, num_lanes=2)


def test_statistics():
    def use(steps):
        shape, masked = steps.reward.shape[2:], (steps.reward, steps.valid)
        tracker, scaler = ja.EpisodeTracker.init(5, shape), ja.ReturnScaler.init(5, shape)
        tracker, scaler = tracker.update(steps)[0], scaler.update(steps, 0.9)[0]
        running = tracker.update(steps), scaler.update(steps, 0.9)
        return running, ja.masked_mean(*masked), ja.standardize(*masked)

    assert_each_entry_as_alone(use)


def test_one_lane_is_tracked_and_scaled_in_its_own_shape():
    steps = ja.Steps(None, None, [[2, 4], [5, 10]], [0, 1], reward_axes=1)
    episodes = ja.EpisodeTracker.init(1, (2,)).update(steps)[1]
    assert [x.tolist() for x in episodes] == [[[0, 0], [7, 14]], [0, 2], [0, 1]]
    rewards = ja.ReturnScaler.init(1, (2,)).update(steps, 0.5)[1]
    assert rewards.tolist() == [[1, 1], [2.5, 2.5]]


@pytest.mark.parametrize(("kind", "more"), [(ja.EpisodeTracker, ()), (ja.ReturnScaler, (0.9,))])
def test_a_running_total_refuses_another_reward_shape(kind, more):
    for shape in ((), (3,), (1, 1)):
        with pytest.raises(ValueError, match=r"reward.*reward_shape=\(2, 3\)"):
            kind.init(5, shape).update(STEPS, *more)
    with pytest.raises(TypeError, match=r"reward_shape.*\(3,\)"):
        kind.init(5, 3)


def test_logs():
    reward, ids = np.arange(8.0).reshape(4, 2), ["a", "b", "a", "b"]
    steps = ja.Steps.from_flat(None, None, reward, episode_ids=ids, reward_axes=1)
    assert steps.reward.tolist() == reward[[0, 2, 1, 3]].tolist()
    assert steps.truncated.tolist() == [0, 1, 0, 1]
    with pytest.raises(ValueError, match=r"reward.*\(4, 2\).*reward_axes=1"):
        ja.Steps.from_flat(None, None, reward, episode_ids=ids)


def test_a_closing_row_of_a_log_must_pay_no_entry():
    def read(last):
        options = dict(lengths=[1, 1], includes_final_observation=True, reward_axes=1)
        return ja.Steps.from_flat(np.arange(4), None, [[1, 2], [0, 0], [3, 4], last], **options)

    assert read([np.nan, np.nan]).reward.tolist() == [[1, 2], [3, 4]]
    for last in ([0, 5], [np.nan, 5]):
        with pytest.raises(ValueError, match="reward at row 3"):
            read(last)
