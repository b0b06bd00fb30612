"""Windows across episodes, goals, editing, loading, and what a buffer refuses."""

import itertools
import pickle
import warnings

import jax
import numpy as np
import pytest

import jaxagents as ja
from tests.oracles import find_runs
from tests.replay.record import LANES, ROWS, OnDevice, assert_fits, counting, rollout

KEY = jax.random.key(0)
FRAME = jax.ShapeDtypeStruct((1, 16, 84, 84), np.uint8)


def atari_row():
    def row(frame):
        nothing = jax.numpy.zeros((1, 16), np.int32)
        return ja.Steps(frame, nothing, nothing.astype(float), nothing > 0, next_observation=frame)

    return jax.eval_shape(row, FRAME)


@pytest.mark.parametrize("shared", [False, True])
def test_windows_across_episodes_see_the_steps_equally_often(shared):
    steps = counting(30, terminated=np.arange(30) % 5 == 4)
    replay = ja.HostReplay(ja.ReplayBuffer(24, 1, share_observations=shared), steps)
    sizes = {"num_windows": 4000, "length": 3, "before": 1, "cross_episodes": True}
    assert not replay.sample(KEY, **sizes).steps.valid.any()
    replay.add(steps)
    sample, oldest = jax.device_get(replay.sample(KEY, **sizes)), 11 if shared else 7
    x = sample.steps.observation.astype(int)
    assert (np.diff(x, axis=0) == 1).all() and (x.min(), x.max()) == (oldest, 30)
    np.testing.assert_array_equal(sample.steps.is_first, x % 5 == 1)
    assert_fits(np.bincount(x[0])[oldest:], sample.probabilities[: 28 - oldest])


@pytest.mark.parametrize("length", [1, 3, 6, 7])
def test_a_start_across_episodes_has_the_chance_of_all_the_steps_that_lead_to_it(length):
    """The lanes hold 9, 7 and 3 steps, so they have room for many windows, for one, or for none."""
    before, rng = 1, np.random.default_rng(0)
    number, priorities = np.arange(1, 37).reshape(3, 12).T, rng.uniform(0.5, 4, (12, 3))
    valid = np.arange(12)[:, None] < [12, 7, 3]
    steps = ja.Steps(number, None, np.ones((12, 3)), number % 5 == 0, valid=valid)
    replay = ja.HostReplay(ja.ReplayBuffer(27, 3, priority_exponent=0.5), steps)
    replay.add(steps, priorities=priorities)
    held = [np.flatnonzero(valid[:, lane])[-9:] for lane in range(3)]
    due = np.zeros(37)  # By the start's number. An invalid window's is 0.
    for lane, times in enumerate(held):
        starts = times[before : max(len(times) - length + 1, 0)]
        for t in times:
            start = number[min(starts, key=lambda s: abs(s - t)), lane] if len(starts) else 0
            due[start] += priorities[t, lane] ** 0.5
    due /= due.sum()
    sample = replay.sample(KEY, num_windows=4000, length=length, before=before, cross_episodes=True)
    drawn = np.asarray(sample.steps.observation)[before]
    np.testing.assert_allclose(sample.probabilities, due[drawn] * (drawn > 0), rtol=1e-5)
    assert_fits(np.bincount(drawn, minlength=37)[due > 0], due[due > 0])


@pytest.mark.parametrize("discount", [None, 0.6, 1.0])
def test_goal_distances_are_spread_over_what_is_in_reach(discount):
    steps = counting(9, truncated=np.arange(9) == 6)
    replay = ja.HostReplay(ja.ReplayBuffer(12, 1, share_observations=True), steps)
    replay.add(steps)
    # The very key that drew the starts, which must not tie a distance to its start.
    batch = replay.sample_transitions(KEY, 20_000, discount=0.9)
    found = replay.sample_future(KEY, batch.indices, horizon=5, discount=discount)
    start, (goal, distance) = jax.device_get((batch.observation, found))
    np.testing.assert_array_equal(goal, start + distance.astype(np.float32))
    for x, reach in zip(range(1, 10), [5, 5, 5, 4, 3, 2, 1, 2, 1], strict=True):
        counts = np.bincount(distance[start == x])[1:]
        assert len(counts) == reach and counts.sum() == (start == x).sum()
        if reach > 1:
            weights = (discount or 1) ** np.arange(reach)
            assert_fits(counts, weights / weights.sum())


@pytest.mark.parametrize("discount", [None, 0.7])
def test_clipped_goals_are_those_of_ogbench(discount):
    """It draws an offset whatever the episode's length, and stops at the final observation."""
    steps = counting(9, truncated=np.arange(9) == 6)
    replay = ja.HostReplay(ja.ReplayBuffer(12, 1), steps)
    replay.add(steps)
    starts = replay.windows(np.arange(20_000) % 9, length=1)
    found = replay.sample_future(KEY, starts.indices, horizon=12, discount=discount, clip=True)
    start, (goal, distance) = jax.device_get((starts.steps.observation[0], found))
    np.testing.assert_array_equal(goal, start + distance.astype(np.float32))
    weights = (discount or 1) ** np.arange(12)
    for x, reach in zip(range(1, 10), [7, 6, 5, 4, 3, 2, 1, 2, 1], strict=True):
        counts = np.bincount(distance[start == x])[1:]
        assert len(counts) == reach and counts.sum() == (start == x).sum()
        if reach > 1:
            assert_fits(
                counts, np.bincount(np.minimum(range(12), reach - 1), weights / sum(weights))
            )


def test_a_long_horizon_finds_each_runs_very_end():
    ends = np.random.default_rng(0).random(3000) < 0.003
    steps, buffer = counting(3000, terminated=ends), ja.ReplayBuffer(2500, 1)
    state = buffer.add(buffer.init(steps), steps)
    starts = buffer.windows(state, np.arange(2500), length=1).indices
    goal, _ = buffer.sample_future(state, KEY, starts, horizon=10**12, clip=True)
    last = [t + next(iter(np.flatnonzero(ends[t:])), 2999 - t) for t in range(500, 3000)]
    np.testing.assert_array_equal(goal, np.add(last, 2))


def test_programs_do_not_grow_with_n_or_the_horizon_and_fit_the_largest_capacity():
    buffer = ja.ReplayBuffer(2**30 - 1, 1, priority_exponent=1.0, share_observations=True)
    state = jax.eval_shape(buffer.init, counting(1))

    def cost(n, horizon):
        def use(state):
            state = buffer.add(state, counting(2))
            batch = buffer.sample_transitions(state, KEY, 32, discount=0.9, n=n)
            whole = buffer.sample(state, KEY, num_windows=2, length=2, cross_episodes=True)
            return batch, whole, buffer.sample_future(state, KEY, batch.indices, horizon=horizon)

        return jax.jit(use).lower(state).as_text().count("\n")

    assert cost(1000, 10) == cost(3, 10) > cost(3, 1000) / 1.3
    with pytest.raises(ValueError, match="horizon: expected at most"):
        cost(3, 10**9)


def test_an_epoch_of_windows_starts_at_every_step_once(x64):
    steps, _ = rollout(4, 12)
    buffer = ja.ReplayBuffer(ROWS * LANES, LANES)
    state = buffer.add(buffer.init(steps), steps)
    flat, size = jax.device_get(buffer.to_steps(state).flatten()), int(buffer.size(state))
    rows = np.concatenate(list(ja.ArrayDataset(np.arange(size), 1, shuffle_key=KEY)))
    found = buffer.windows(state, rows, length=2).steps.action[0]
    np.testing.assert_array_equal(found, flat.action[flat.valid][rows])
    outside = [-1, size, 2**32 if x64 else -(2**31)]
    assert not buffer.windows(state, outside, length=2, before=1, pad="edge").steps.action.any()
    for wrong in (0, [0.0], [[0]], [True]):
        with pytest.raises(TypeError, match="rows: expected a vector of ints"):
            buffer.windows(state, wrong, length=2)


def test_a_million_atari_steps_are_stored_once_and_never_copied():
    buffer = ja.ReplayBuffer(10**6, 16, priority_exponent=0.6, share_observations=True)
    state = jax.eval_shape(buffer.init, atari_row())
    assert sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state)) < 7.15e9

    def step(state, steps):
        state = buffer.add(state, steps)
        batch = buffer.sample_transitions(state, KEY, 8, discount=0.9, n=3, stack=4)
        goals = buffer.sample_future(state, KEY, batch.indices, horizon=1000)
        return buffer.set_priorities(state, batch.indices, batch.reward), batch, goals

    memory = jax.jit(step, donate_argnums=0).lower(state, atari_row()).compile().memory_analysis()
    # The smallest array is a megabyte of flags, and the frames in reach of the goals are 56.
    assert memory.temp_size_in_bytes < 900_000
    assert memory.output_size_in_bytes - memory.alias_size_in_bytes < 900_000


def runs_of(steps):
    """The numbers of each run's steps, and whether it terminated."""
    s = jax.device_get(steps.replace(is_first=steps.is_first))
    runs = find_runs(s.terminated, s.truncated, s.valid, s.is_first)
    return [([int(s.action[at]) for at in run], bool(s.terminated[run[-1]])) for run in runs]


@pytest.mark.parametrize(
    ("kind", "shared", "lanes", "capacity"),
    [
        (OnDevice, False, 3, 42),  # Too short for the filler rows.
        (OnDevice, True, 2, 80),
        (ja.HostReplay, True, 3, 90),
        (ja.HostReplay, False, 5, 40),
    ],
)
def test_load_keeps_every_step_and_joins_no_runs(kind, shared, lanes, capacity):
    steps, _ = rollout(3, 15, first=True)
    steps = jax.device_get(steps.replace(valid=steps.valid & (np.arange(15) != 7)[:, None]))
    example = jax.tree.map(lambda x: np.zeros((1, lanes, *x.shape[2:]), x.dtype), steps)
    replay = kind(ja.ReplayBuffer(capacity, lanes, share_observations=shared), example)
    replay.load(steps)
    held = jax.device_get(replay.to_steps())
    assert held.shape == (capacity // lanes, lanes)
    for name in ("observation", "next_observation", "reward", "extras", "terminated", "is_first"):
        for found, due in zip(
            *(jax.tree.leaves(getattr(s, name)) for s in (held, steps)), strict=True
        ):
            np.testing.assert_array_equal(
                found.swapaxes(0, 1)[held.valid.T], due.swapaxes(0, 1)[steps.valid.T]
            )

    def links(steps):
        return {pair for run, _ in runs_of(steps) for pair in itertools.pairwise(run)}

    cuts = {first for first, _ in links(steps) - links(held)}
    assert links(held) <= links(steps)
    if lanes == LANES:
        assert not cuts and (held.truncated[-1] == steps.truncated[-1])[steps.valid[-1]].all()
    else:
        assert cuts and cuts <= set(held.action[-1].tolist())
        assert (held.truncated | held.terminated)[-1].all() and np.ptp(held.valid.sum(0)) <= 1


@pytest.mark.parametrize("kind", [OnDevice, ja.HostReplay])
@pytest.mark.parametrize("ended", [False, True])
def test_no_stack_joins_two_lanes_that_meet_in_one_state(kind, ended):
    seen, no = np.float32([[1, 4], [2, 5], [3, 6]]), np.zeros((3, 2), bool)
    steps = ja.Steps(seen, None, seen, (seen == 3) & ended, next_observation=seen + 1, is_first=no)
    replay = kind(ja.ReplayBuffer(16, 1), steps)
    for given in [steps] if ended else [steps, steps.flatten()]:
        replay.load(given)
        batch = jax.device_get(replay.sample_transitions(KEY, 60, discount=0.9, stack=3))
        assert np.unique(batch.observation[batch.valid], axis=0).tolist() == [[1, 2, 3], [4, 5, 6]]


def test_a_resized_buffer_carries_its_runs_on_with_fresh_priorities():
    options = {"priority_exponent": 1.0, "share_observations": True}
    small, large = (ja.HostReplay(ja.ReplayBuffer(n, 1, **options), counting(1)) for n in (4, 9))
    small.add(counting(5), priorities=[9.0, 9, 0, 2, 7])
    large.load(small.to_steps())
    large.add(counting(6)[5:])
    b = jax.device_get(large.sample_transitions(KEY, 50, discount=1.0, n=2))
    rows = np.column_stack([b.observation, b.next_observation, b.probabilities])
    assert np.unique(rows, axis=0).tolist() == [[x, min(x + 2, 7), 0.25] for x in (3, 4, 5, 6)]


@pytest.mark.parametrize("kind", [OnDevice, ja.HostReplay])
def test_load_refuses_to_drop_a_step(kind):
    replay = kind(ja.ReplayBuffer(5, 1, share_observations=True), counting(1))
    replay.load(counting(4))
    with pytest.raises(ValueError, match=r"capacity.*all 4 steps.*3 of them.*final observation"):
        replay.load(counting(4, terminated=[0, 1, 0, 0]))
    assert replay.size() == 4


def test_a_state_of_another_buffer_is_refused():
    steps, settings = counting(2), {"capacity": 8, "num_lanes": 1, "priority_exponent": 0.5}
    state = pickle.loads(pickle.dumps(ja.ReplayBuffer(**settings).init(steps)))
    for change, found in [
        ({"capacity": 16}, "capacity=8 and num_lanes=1"),
        ({"priority_exponent": 1.0}, "priority_exponent=0.5"),
        ({"priority_exponent": None}, "priorities"),
        ({"share_observations": True}, "share_observations=False"),
    ]:
        with pytest.raises(ValueError, match=rf"found one with {found}.*load\(old_buffer.to_steps"):
            ja.ReplayBuffer(**settings | change).add(state, steps)


def test_a_large_eager_add_warns_once_and_a_donated_one_never():
    row = ja.Steps(np.ones((1, 1000), np.uint8), None, [1.0], [False])
    buffer = ja.ReplayBuffer(70_001, 1)
    state = jax.jit(buffer.add, donate_argnums=0)(buffer.init(row), row)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        buffer.add(buffer.add(state, row), row)
    (warning,) = seen
    assert warning.filename == __file__
    assert all(way in str(warning.message) for way in ("70 MB", "donate_argnums", "HostReplay"))


@pytest.mark.parametrize("kind", [OnDevice, ja.HostReplay])
def test_bad_edits_are_named(kind):
    steps, _ = rollout(0, 1)
    replay = kind(ja.ReplayBuffer(ROWS * LANES, LANES), steps)
    indices = replay.sample(KEY, num_windows=4, length=2).indices
    good = np.zeros((2, 4), np.int32)
    for extras, options, message in [
        ({"latent": good}, {"cross_episodes": True}, "cross_episodes.*as when drawn"),
        ({"latent": good}, {"before": 2}, r"extras.*\[0 \+ 2, 4.*before=2"),
        ({"latent": good[[0, 1, 1]]}, {}, r"extras.*shape \(3, 4\)"),
        ({"latent": good.T}, {}, r"extras.*shape \(4, 2\)"),
        ({"latent": good + 0.5}, {}, r"latent.*int32.*float32"),
        ({"other": good}, {}, "other"),
    ]:
        with pytest.raises(ValueError, match=message):
            replay.set_extras(indices, extras, **options)
    burnt_in = replay.sample(KEY, num_windows=4, length=2, before=1).indices
    with pytest.raises(ValueError, match=r"extras.*\[1 \+ 2, 4.*pass before=0"):
        replay.set_extras(burnt_in, {"latent": good})
    with pytest.raises(TypeError, match=r"sample\.indices"):
        replay.sample_future(KEY, np.arange(4), horizon=2)
    with pytest.raises(ValueError, match=r"before \+ length.*9 steps"):
        replay.sample(KEY, num_windows=1, length=10, cross_episodes=True)
    with pytest.raises(ValueError, match="priorities: expected a priority_exponent"):
        replay.add(steps, priorities=np.ones((1, LANES)))
    prioritised = kind(ja.ReplayBuffer(ROWS * LANES, LANES, priority_exponent=1), steps)
    with pytest.raises(ValueError, match=r"priorities.*\(1, 3\)"):
        prioritised.add(steps, priorities=np.ones(LANES))
