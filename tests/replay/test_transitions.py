"""`sample_transitions`: what is drawn, and stacks beside those of real frame stackers."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxagents as ja
from tests.replay.record import LANES, ROWS, OnDevice, Record, assert_fits, counting, rollout

KEY = jax.random.key(0)


@pytest.mark.parametrize("exponent", [None, 0.5])
def test_lanes_that_fill_unevenly_are_drawn_fairly(exponent):
    steps, is_first = rollout(2, 14)
    buffer = ja.ReplayBuffer(
        ROWS * LANES, LANES, priority_exponent=exponent, share_observations=True
    )
    given = np.random.default_rng(0).uniform(0.1, 9, steps.shape) if exponent else None
    replay, record = ja.HostReplay(buffer, steps), Record(shared=True)
    replay.add(steps, priorities=given)
    record.add(steps, is_first, given)
    assert len({sum(map(bool, record.lane(lane))) for lane in range(LANES)}) > 1
    drawn = np.asarray(replay.sample_transitions(KEY, 30_000, discount=0.9).action)
    chances = record.chances(exponent)
    counts = np.bincount(drawn, minlength=steps.valid.size + 1)[list(chances)]
    assert counts.sum() == 30_000
    assert_fits(counts, list(chances.values()))


@pytest.mark.parametrize("shared", [False, True])
def test_known_values(shared, x64):
    steps = counting(5, terminated=[0, 1, 0, 0, 0], truncated=[0, 0, 0, 1, 0])
    buffer = ja.ReplayBuffer(8, 1, share_observations=shared)
    state = buffer.add(buffer.init(steps), steps)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, jax.eval_shape(buffer.init, steps))
    b = jax.device_get(buffer.sample_transitions(state, KEY, 60, discount=0.5, n=2, stack=2))
    rows = np.column_stack([b.observation, b.reward, b.discount, b.next_observation])
    assert np.unique(rows, axis=0).tolist() == [
        [0, 1, 1 + 2 / 2, 0, 2, 3],
        [0, 3, 3 + 4 / 2, 0.25, 4, 5],
        [0, 5, 5, 0.5, 5, 6],
        [1, 2, 2, 0, 2, 3],
        [3, 4, 4, 0.5, 4, 5],
    ]


@pytest.mark.parametrize("way", ["plain", "shared and stacked", "windows"])
def test_only_a_terminations_successor_is_made_finite(way):
    def nest(x):
        return {"x": np.stack([x, np.arange(6)], 1).astype(np.float32), "n": np.arange(6)}

    flags = {"terminated": [0, 1, 1, 0, 0, 0], "truncated": [0, 0, 0, 1, 0, 1]}
    later = nest([1, np.nan, -np.inf, np.nan, 5, 6])
    steps = ja.Steps(nest(np.arange(6)), np.arange(6), np.ones(6), **flags, next_observation=later)
    if way == "windows":
        windows = ja.sample_windows(KEY, steps, num_windows=60, length=2)
        first, (_, discount, found) = windows.action[0], ja.n_step_transition(windows, 0.5)
    else:
        buffer = ja.ReplayBuffer(12, 1, share_observations=way != "plain")
        options = {"discount": 0.5, "n": 2, "stack": None if way == "plain" else 2}
        batch = buffer.sample_transitions(buffer.load(steps), KEY, 60, **options)
        first, discount, found = batch.action, batch.discount, batch.next_observation
        found = found if way == "plain" else jax.tree.map(lambda x: x[:, -1], found)
    first, last = np.asarray(first), np.array([1, 1, 2, 3, 5, 5])
    assert set(first) == set(range(6))
    np.testing.assert_array_equal(discount, np.array([0, 0, 0, 0.5, 0.25, 0.5])[first])
    # A truncated step's target needs its successor, so that NaN stays, as it does in `gae`.
    np.testing.assert_array_equal(found["x"][:, 0], np.array([0, 0, 0, np.nan, 6, 6])[first])
    np.testing.assert_array_equal([found["x"][:, 1], found["n"]], [last[first]] * 2)


def test_rows_without_their_earlier_frames_do_not_pile_up():
    buffer = ja.ReplayBuffer(21, 1, priority_exponent=1.0, share_observations=True)
    replay = ja.HostReplay(buffer, counting(1))
    replay.add(counting(30))  # It holds 11 to 30, so the stacks of 11, 12 and 13 are gone.
    first = replay.sample_transitions(KEY, 500, discount=0.9, stack=4)
    assert 50 < (~np.asarray(first.valid)).sum() < 100
    np.testing.assert_array_equal(first.importance_weights(), first.valid.astype(float))
    replay.set_priorities(first.indices, np.full(500, 1e-3))
    later = replay.sample_transitions(KEY, 500, discount=0.9, stack=4)
    assert set(later.reward.tolist()) == set(range(14, 31))


def test_successors_are_shared_by_their_bits():
    """A NaN is shared with itself, and -0.0 is not with 0.0. Each leaf has a say."""
    x, successor = np.float32([1, np.nan, 0.0, 4]), np.float32([np.nan, -0.0, 4, 5])
    steps = ja.Steps(
        (x, [0, 1, 2, 9]), None, np.ones(4), [0] * 4, next_observation=(successor, [1, 2, 3, 4])
    )
    for kind in (OnDevice, ja.HostReplay):
        replay = kind(ja.ReplayBuffer(7, 1, share_observations=True), steps)
        replay.add(steps)
        held = jax.device_get(replay.to_steps())
        assert replay.size() == 4
        assert held.observation[0][3:].tobytes() == x.tobytes()
        assert held.next_observation[0][3:].tobytes() == successor.tobytes()
        assert held.observation[1][3:, 0].tolist() == [0, 1, 2, 9]


def test_it_maps_over_buffers_scans_and_differentiates():
    buffer = ja.ReplayBuffer(8, 1, share_observations=True)

    def total(scale, discount):
        def add(state, row):
            return buffer.add(state, jax.tree.map(lambda x: x[None], row)), None

        steps = counting(3, valid=[1, 1, 0]).replace(reward=scale * jnp.ones(3))
        steps = steps.replace(reward=steps.reward + jnp.array([0, 0, jnp.nan]))
        state = jax.lax.scan(add, buffer.init(steps), steps)[0]
        batch = buffer.sample_transitions(state, KEY, 20, discount=discount, n=3)
        return jnp.where(batch.observation == 1, batch.reward, 0).max()

    both = jax.jit(jax.vmap(jax.value_and_grad(total, (0, 1))))
    found = both(np.float32([2, 3]), np.float32([0.5, 0]))
    # The first step's return is scale * (1 + discount).
    np.testing.assert_allclose(jax.tree.leaves(found), [[3, 3], [1.5, 1], [2, 3]], rtol=1e-6)


def test_each_reward_entry_is_as_if_alone():
    steps, _ = rollout(2, 12)
    buffer = ja.ReplayBuffer(ROWS * LANES, LANES, share_observations=True)

    def use(steps):
        replay = ja.HostReplay(buffer, steps)
        replay.add(steps)
        batch = replay.sample_transitions(KEY, 30, discount=0.9, n=3)
        windows = replay.sample(KEY, num_windows=30, length=3).steps
        return batch.reward, batch.discount, windows.reward, replay.to_steps().reward

    reward = np.stack([steps.reward, steps.reward**2, -steps.reward], -1)
    together = jax.device_get(use(steps.replace(reward=reward)))
    for entry in np.ndindex(2, 3):
        alone = use(steps.replace(reward=reward[(..., *entry)]))
        for found, due in zip(together, alone, strict=True):
            np.testing.assert_allclose(found[(..., *entry)], due, rtol=1e-6, strict=True)


def assert_stacks_are_the_actors(env, length, capacity, pad, kind=ja.HostReplay, shared=True):
    """`env` stacks four frames. The buffer gets the newest alone, and must rebuild the rest."""
    collector = ja.envs.make_collector(env)
    lanes = collector.num_envs

    def policy(_, timestep, key):
        return None, ja.specs.sample_spec_nest(collector.action_spec, key, (lanes,)), None

    seen = jax.device_get(collector.collect(collector.init(KEY), policy, None, length)[2])
    frames = seen.replace(
        observation=seen.observation[:, :, -1],
        next_observation=seen.next_observation[:, :, -1],
        extras=np.arange(length * lanes).reshape(length, lanes),
    )
    replay = kind(ja.ReplayBuffer(capacity, lanes, share_observations=shared), frames)
    frames = jax.device_get(frames)
    for start in range(0, length, 20):
        replay.add(jax.tree.map(lambda x, t=start: x[t : t + 20], frames))
    batch = replay.sample_transitions(KEY, 8 * capacity, discount=0.9, stack=4, pad=pad)
    batch = jax.device_get(batch)
    numbers, rows = np.unique(batch.extras[batch.valid], return_index=True)
    at, rows = np.divmod(numbers, lanes), np.flatnonzero(batch.valid)[rows]
    np.testing.assert_array_equal(batch.observation[rows], seen.observation[at])
    np.testing.assert_array_equal(batch.next_observation[rows], seen.next_observation[at])
    np.testing.assert_array_equal(batch.discount[rows] == 0, seen.terminated[at])
    assert len(rows) >= replay.size() - 3 * lanes - 2 and replay.size() < seen.valid.sum()
    assert seen.is_first[at].any() and seen.terminated[at].any()
    return seen.truncated[at].sum()


@pytest.mark.parametrize(("mode", "shared"), [("NextStep", True), ("SameStep", False)])
def test_stacks_are_those_of_gymnasium(mode, shared):
    gym = pytest.importorskip("gymnasium")

    def make():
        return gym.wrappers.FrameStackObservation(gym.make("CartPole-v1", max_episode_steps=16), 4)

    env = gym.vector.SyncVectorEnv([make] * 2, autoreset_mode=mode)
    assert assert_stacks_are_the_actors(env, 200, 300, "edge", shared=shared)


@pytest.mark.suites
@pytest.mark.parametrize(
    ("kind", "mode", "episodic_life"),  # Every pair of settings meets once.
    [
        (OnDevice, "NextStep", False),
        (OnDevice, "SameStep", True),
        (ja.HostReplay, "NextStep", True),
        (ja.HostReplay, "SameStep", False),
    ],
)
def test_stacks_are_those_of_ale(kind, mode, episodic_life):
    from ale_py.vector_env import AtariVectorEnv

    options = {"autoreset_mode": mode, "episodic_life": episodic_life, "num_threads": 1}
    assert_stacks_are_the_actors(AtariVectorEnv("breakout", 2, **options), 400, 600, "zeros", kind)


def test_bad_arguments_are_named():
    buffer = ja.ReplayBuffer(8, 1)
    state, bare = buffer.init(counting(2)), counting(2).replace(next_observation=None)
    for options, message in [
        ({"pad": "wrap"}, "pad.*'zeros', 'edge'"),
        ({"n": 0}, "n: expected at least 1"),
        ({"stack": 0}, "stack: expected at least 1"),
        ({"discount": 99}, r"discount.*\[0, 1\]"),
        ({"discount": [0.9, 0.9]}, "discount.*scalar"),
    ]:
        with pytest.raises(ValueError, match=message):
            buffer.sample_transitions(state, KEY, 2, **{"discount": 0.9} | options)
    with pytest.raises(ValueError, match=r"next_observation.*share_observations=True"):
        buffer.sample_transitions(buffer.init(bare), KEY, 2, discount=0.9)
    shared = ja.ReplayBuffer(8, 1, share_observations=True)
    with pytest.raises(ValueError, match="a next_observation, for share_observations"):
        shared.init(bare)
    with pytest.raises(ValueError, match=r"next_observation.*float32.*int32"):
        shared.init(bare.replace(next_observation=[1, 2]))
    with pytest.raises(ValueError, match="capacity: expected at least 4"):
        ja.ReplayBuffer(3, 2, share_observations=True)
