import jax
import numpy as np
import pytest

import jaxagents as ja
from tests.oracles import random_steps

update = jax.jit(ja.EpisodeTracker.update)


def by_a_loop(state, steps, given):
    """Advances `state`, which holds each lane's return, length and whether it saw the start."""
    s, report = jax.device_get(steps), np.zeros((3, *steps.shape))
    for t, lane in np.ndindex(steps.shape):
        if s.is_first[t, lane] if given else s.valid[t, lane] and state[1, lane] == 0:
            state[:, lane] = 0, 0, 1
        if s.valid[t, lane]:
            state[:2, lane] += s.reward[t, lane], 1
            if s.terminated[t, lane] or s.truncated[t, lane]:
                report[:, t, lane] = state[:, lane] * state[2, lane]
                state[:, lane] = 0, 0, not given
    return report


def test_reports_equal_a_loop(x64):
    """Rollouts with and without `is_first` follow each other, as after a change of collector."""
    tracker, state = ja.EpisodeTracker.init(16), np.zeros((3, 16))
    for seed, given in enumerate([0, 1, 1, 1, 0, 0, 1, 0, 1, 1, 0, 0] * 2):
        end, hole = [(0.1, 1), (0.1, 0.1), (0.02, 0.1), (0.2, 0.8), (0.3, 0)][seed % 5]
        steps = random_steps(seed, (11, 16), end, hole, first=0.08 if given else None)
        tracker, episodes = update(tracker, steps)
        np.testing.assert_allclose(np.array(episodes), by_a_loop(state, steps, given), atol=1e-5)


@pytest.mark.optimized
def test_a_million_small_rewards_add_up():
    time = np.arange(10**6 + 5000)
    reward = np.where(time == len(time) - 9, np.inf, 0.1)
    steps = ja.Steps(None, None, reward, np.isin(time, [10**6 - 1, 10**6 + 9, time[-1]]))
    episodes = jax.device_get(update(ja.EpisodeTracker.init(1), steps)[1])
    np.testing.assert_allclose(episodes.returns[episodes.valid], [1e5, 1, np.inf], rtol=1e-5)
    assert episodes.lengths[episodes.valid].tolist() == [10**6, 10, 4990]


@pytest.mark.optimized
@pytest.mark.parametrize("rows", [1, 8, 1000, 250_000])
def test_a_long_episode_adds_up_however_it_is_cut(rows):
    rewards = np.stack([np.full(10**6, 0.1), np.random.default_rng(0).random(10**6) ** 9], 1)
    last = np.broadcast_to(np.arange(10**6)[:, None] == 10**6 - 1, rewards.shape)
    steps = ja.Steps(None, None, rewards, last)
    rollouts = jax.tree.map(lambda x: x.reshape(-1, rows, 2), steps)
    episodes = jax.lax.scan(update, ja.EpisodeTracker.init(2), rollouts)[1]
    np.testing.assert_allclose(episodes.returns[-1, -1], rewards.sum(0), rtol=1e-6)


def test_the_mean_return_is_nan_until_an_episode_ends():
    steps = ja.Steps(None, None, [[[1, 10], [2, 20], [4, 40]]], [[0, 0, 0]])
    tracker, episodes = ja.EpisodeTracker.init(3, (2,)).update(steps)
    np.testing.assert_array_equal(episodes.mean_return, [np.nan, np.nan])
    episodes = tracker.update(steps.replace(terminated=[[1, 1, 0]]))[1]
    assert episodes.mean_return.tolist() == [3, 30]


def test_a_nan_stays_in_its_episode_and_no_rows_change_nothing():
    tracker = ja.EpisodeTracker.init(1).update(ja.Steps(None, None, [np.nan], [0]))[0]
    tracker, episodes = tracker.update(ja.Steps(None, None, [], []))
    assert episodes.valid.shape == (0,)
    episodes = tracker.update(ja.Steps(None, None, [1.0, 2, 3], [1, 0, 1]))[1]
    np.testing.assert_array_equal(episodes, [[np.nan, 0, 5], [2, 0, 2], [1, 0, 1]])


def test_an_episode_is_reported_once_across_rollouts():
    tracker, first = ja.EpisodeTracker.init(1).update(ja.Steps(None, None, [[1], [2]], [[0], [0]]))
    _, second = tracker.update(ja.Steps(None, None, [[3]], [[1]]))
    assert not first.valid.any()
    assert [x.item() for x in second] == [6, 3, True]


def test_the_tracker_refuses_other_lanes():
    with pytest.raises(ValueError, match=r"\[T, 4\]"):
        ja.EpisodeTracker.init(4).update(random_steps(0, (4,)))


def test_a_flag_that_stays_set_ends_one_episode():
    steps = ja.Steps(None, None, [1.0, 1, 0, 0, 5], [0, 1, 1, 1, 1], is_first=[1, 0, 0, 0, 1])
    _, episodes = ja.EpisodeTracker.init(1).update(steps)
    assert episodes.returns[episodes.valid].tolist() == [2, 5]
