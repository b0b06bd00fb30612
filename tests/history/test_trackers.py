import itertools

import chex
import jax
import numpy as np
import pytest

import jaxagents as ja
from jaxagents.history import trackers
from jaxagents.history.moments import Sum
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

    def add(carry, rollout):
        tracker, episodes = update(carry[0], rollout)
        return (tracker, episodes.returns[-1]), None

    _, total = jax.lax.scan(add, (ja.EpisodeTracker.init(2), np.zeros(2)), rollouts)[0]
    np.testing.assert_allclose(total, rewards.sum(0), rtol=1e-6)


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


@pytest.mark.parametrize("first", [None, 0.15])
def test_the_scaler_equals_a_loop(first, x64):
    steps = random_steps(0, (60, 4), first=first)
    s, totals, seen, expected = jax.device_get(steps), np.zeros(4), [], np.zeros((60, 4))
    for t in range(60):
        for lane in range(4):
            if first and s.is_first[t, lane]:
                totals[lane] = 0
            if s.valid[t, lane]:
                totals[lane] = 0.9 * totals[lane] + float(s.reward[t, lane])
                seen.append(totals[lane])
                totals[lane] *= not (s.terminated[t, lane] or s.truncated[t, lane])
        if t % 5 == 4:
            rows = slice(t - 4, t + 1)
            expected[rows] = np.where(s.valid[rows], s.reward[rows] / np.std(seen), 0)
    rollouts = jax.tree.map(lambda x: x.reshape(12, 5, *x.shape[1:]), steps)
    scaler, found = jax.lax.scan(lambda s, x: s.update(x, 0.9), ja.ReturnScaler.init(4), rollouts)
    np.testing.assert_allclose(found.reshape(60, 4), expected, rtol=1e-12 if x64 else 1e-5)
    assert scaler.moments.count == len(seen)


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e30])
def test_the_scaler_passes_over_a_reward_that_is_not_finite(bad):
    """Lane 0 goes on after its bad reward, which ends a rollout. Lane 1's episode ends on one."""
    reward = np.array([[2, 4], [bad, bad], [3, 1], [6, 2]])
    steps = ja.Steps(None, None, reward, [[0, 0], [0, 1], [0, 0], [0, 0]])
    scaler, early = ja.ReturnScaler.init(2).update(steps[:2], 0.5)
    scaler, late = scaler.update(steps[2:], 0.5)
    returns = [2, 4, 8, 4, 1, 2.5]  # Lane 0's, then lane 1's.
    chex.assert_tree_all_finite(scaler)
    assert scaler.moments.count == len(returns)
    np.testing.assert_array_equal(early, [[2, 4], [np.nan, np.nan]])
    np.testing.assert_allclose(late, reward[2:] / np.std(returns), rtol=1e-6)


def test_one_agents_bad_reward_leaves_anothers_return_whole():
    steps = ja.Steps(None, None, [[2, 2], [np.nan, 7], [3, 4]], [0, 0, 0], reward_axes=1)
    scaler, rewards = ja.ReturnScaler.init(1, (2,)).update(steps, 0.5)
    assert scaler.moments.mean.tolist() == [3, 5]  # G is 2 and 4 for one, 2 and 8 for the other.
    np.testing.assert_allclose(rewards, steps.reward / np.float32([[1, 3]]))


def test_its_statistics_are_gymnasiums_within_an_episode():
    """At an episode's end they differ: Gymnasium carries its sum on into the next."""
    gym = pytest.importorskip("gymnasium")
    inner = gym.make_vec("Pendulum-v1", 4, vectorization_mode="sync")
    raw = []
    inner = gym.wrappers.vector.TransformReward(inner, lambda r: raw.append(r.copy()) or r)
    env = gym.wrappers.vector.NormalizeReward(inner, gamma=0.9)
    env.reset(seed=0)
    theirs = [env.step(np.zeros((4, 1), np.float32))[1] for _ in range(60)]
    steps = ja.Steps(None, None, np.array(raw), np.zeros((60, 4), bool))
    rows = jax.tree.map(lambda x: x[:, None], steps)
    scaler, ours = jax.lax.scan(lambda s, x: s.update(x, 0.9), ja.ReturnScaler.init(4), rows)
    np.testing.assert_allclose(ours[:, 0], theirs, rtol=1e-3)
    found = (scaler.moments.mean, scaler.moments.variance)
    np.testing.assert_allclose(found, (env.return_rms.mean, env.return_rms.var), rtol=1e-4)


@pytest.mark.parametrize(("reward", "valid"), [(0, 1), (0.3, 1), (np.nan, 0)])
def test_rewards_keep_their_scale_until_the_return_varies(reward, valid):
    steps = ja.Steps(None, None, np.full(7, reward), np.ones(7), valid=np.full(7, valid))
    scaler, rewards = ja.ReturnScaler.init(1).update(steps, 0.9)
    chex.assert_tree_all_finite(scaler)
    np.testing.assert_allclose(rewards, reward if valid else 0)


def test_the_first_rewards_of_nearly_equal_lanes_are_clipped():
    steps = ja.Steps(None, None, [[1.001, 1.002]], [[False, False]])
    scaler = ja.ReturnScaler.init(2)
    assert scaler.update(steps, 0.99)[1].tolist() == [[10, 10]]
    assert scaler.update(steps.replace(reward=-steps.reward), 0.99, clip=3)[1].max() == -3
    np.testing.assert_allclose(scaler.update(steps, 0.99, clip=None)[1], [[2002, 2004]], rtol=1e-3)


@pytest.mark.optimized
@pytest.mark.parametrize("rows", [1, 1000])
@pytest.mark.parametrize("discount", [0.99, 1.0])
def test_the_scale_is_right_after_a_million_step_episode(rows, discount):
    rewards = np.random.default_rng(0).random(10**6, np.float32)
    factor = float(np.float32(discount))
    returns = list(itertools.accumulate(rewards.tolist(), lambda total, x: factor * total + x))
    rollouts = jax.tree.map(
        lambda x: x.reshape(-1, rows), ja.Steps(None, None, rewards, rewards < 0)
    )
    scaler, _ = jax.lax.scan(lambda s, x: s.update(x, discount), ja.ReturnScaler.init(1), rollouts)
    found = scaler.moments.mean, scaler.moments.variance
    np.testing.assert_allclose(found, (np.mean(returns), np.var(returns)), rtol=1e-5)


def test_axis_name_pools_the_statistics():
    steps = random_steps(0, (5, 4))
    halves = jax.tree.map(lambda x: x.reshape(5, 2, 2, *x.shape[2:]), steps)

    def scale(half):
        return ja.ReturnScaler.init(2).update(half, 0.9, axis_name="i")[1]

    found = jax.jit(jax.vmap(scale, 1, 1, axis_name="i"))(halves).reshape(5, 4)
    whole = jax.jit(lambda s: ja.ReturnScaler.init(4).update(s, 0.9)[1])(steps)
    np.testing.assert_allclose(found, whole, rtol=1e-5)


def test_the_scalers_mistakes_are_named():
    steps = random_steps(0, (5, 4))
    for lanes, discount, message in [
        (3, 0.9, r"\[T, 3\]"),
        (4, 2, "discount"),
        (4, [1], "discount"),
    ]:
        with pytest.raises(ValueError, match=message):
            ja.ReturnScaler.init(lanes).update(steps, discount)


@pytest.mark.parametrize("method", [trackers._compensated, trackers._in_blocks])
@pytest.mark.parametrize("discount", [None, 0.999])
def test_both_platforms_sums_keep_their_digits(method, discount):
    rng = np.random.default_rng(0)
    x, afresh = rng.random((20_000, 3, 2), np.float32), rng.random((20_000, 3)) < [0, 0.001, 0.3]
    decay = discount and np.full_like(x, discount)
    expected, total = np.empty(x.shape), np.full((3, 2), 1e4)
    for t in range(len(x)):
        total = expected[t] = ~afresh[t, :, None] * total * np.float32(discount or 1) + x[t]
    sums, last = jax.jit(method)(Sum.of(np.full((3, 2), 1e4, np.float32)), x, afresh, decay)
    np.testing.assert_allclose(sums, expected, rtol=2e-4 if discount else 1e-6)
    np.testing.assert_array_equal(last.value, sums[-1])


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("first", [None, 0.1])
def test_replicated_statistics_take_lanes_that_are_sharded_explicitly(first):
    @jax.jit
    def twice(tracker, scaler, steps):
        for _ in range(2):
            (tracker, episodes), (scaler, scaled) = tracker.update(steps), scaler.update(steps, 0.9)
        return episodes, scaled

    fresh = ja.EpisodeTracker.init(4), ja.ReturnScaler.init(4)
    steps = random_steps(0, (11, 4), 0.2, 0.1, first=first)
    explicit = jax.sharding.AxisType.Explicit
    mesh = jax.make_mesh((2,), ("x",), (explicit,), devices=jax.devices("cpu")[:2])
    replicated = jax.device_put(fresh, jax.NamedSharding(mesh, jax.P()))
    sharded = jax.device_put(steps, jax.NamedSharding(mesh, jax.P(None, "x")))
    found, due = jax.device_get((twice(*replicated, sharded), twice(*fresh, steps)))
    chex.assert_trees_all_close(found, due, rtol=1e-5)
