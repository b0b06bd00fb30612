import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization

import jaxagents as ja
from tests.oracles import episode, random_flags, random_steps, runs_of

ZEROS, FLAGS = np.zeros(3), np.zeros(3, bool)


@pytest.mark.parametrize("shape", [(30,), (12, 5), (1, 4), (0,), (0, 2), (3, 0)])
@pytest.mark.parametrize("first", [None, 0.2])
def test_members_follow_the_runs(shape, first):
    steps = random_steps(0, shape, hole=0.2, first=first)
    host = jax.device_get(steps)
    position, interrupted = np.zeros(shape, int), np.zeros(shape, bool)
    for run in runs_of(steps):
        interrupted[run[-1]] = not host.terminated[run[-1]]
        for index, row in enumerate(run):
            position[row] = index
    found = jax.jit(lambda s: (s.position, s.interrupted, s.starts))(steps)
    chex.assert_trees_all_equal(found, (position, interrupted, host.valid & (position == 0)))

    flat = jax.device_get(jax.jit(ja.Steps.flatten)(steps))
    before, after = ([[s.action[r] for r in run] for run in runs_of(s)] for s in (host, flat))
    assert before == after
    np.testing.assert_array_equal(flat.is_first, np.asarray(steps.is_first).T.ravel())
    assert flat.truncated[interrupted.T.ravel()].all()


def test_is_first_is_derived_across_holes():
    flags = {"terminated": [1, 0, 0, 0, 1, 0, 0], "truncated": [0, 0, 0, 0, 0, 0, 0]}
    steps = ja.Steps(None, None, np.zeros(7), **flags, valid=[0, 1, 0, 1, 1, 0, 1])
    assert steps.is_first.tolist() == [0, 1, 0, 0, 0, 0, 1]
    assert len(jax.tree.leaves(steps)) == 4
    changed = steps.replace(truncated=[0, 1, 0, 0, 0, 0, 0])
    assert changed.is_first.tolist() == [0, 1, 0, 1, 0, 0, 1]


@pytest.mark.parametrize("lanes", [(), (2,)])
def test_single_rows_stack_in_a_scan(lanes):
    def body(_, t):
        t = jnp.full(lanes, t)
        return None, ja.Steps({"t": t}, t, t.astype(float), terminated=t == 1)

    steps = jax.lax.scan(body, None, jnp.arange(4))[1]
    assert steps.is_first.reshape(4, -1)[:, 0].tolist() == [1, 0, 1, 0]
    chex.assert_shape([steps.valid, steps.truncated], (4, *lanes))


@pytest.mark.parametrize("shape", [(12,), (6, 3), (0, 2)])
def test_episode_index_numbers_the_runs_lane_after_lane(shape):
    flags = random_flags(np.random.default_rng(1), shape, end=0.2, hole=0.2)
    steps = ja.Steps(None, None, np.zeros(shape), **flags)
    due = np.full(shape, -1)
    for number, run in enumerate(runs_of(steps)):
        for row in run:
            due[row] = number
    compiled = jax.jit(lambda x: x.episode_index)(steps)
    for found in (steps.episode_index, jax.device_get(steps).episode_index, compiled):
        assert found.dtype == np.int32 and found.tolist() == due.tolist()
    assert steps.flatten().episode_index.tolist() == due.T.ravel().tolist()


def test_episode_index_counts_across_devices():
    steps = ja.Steps(None, None, np.zeros((2, 4)), [[1, 0, 1, 0], [0, 0, 0, 0]])
    mesh = jax.make_mesh((4,), ("lanes",), devices=jax.devices("cpu"))
    steps = jax.device_put(steps, jax.NamedSharding(mesh, jax.P(None, "lanes")))
    with jax.set_mesh(mesh):
        for read in (lambda x: x.episode_index, jax.jit(lambda x: x.episode_index)):
            assert read(steps).tolist() == [[0, 2, 3, 5], [1, 2, 4, 5]]


def test_successors_never_cross_an_end():
    flags = {"terminated": [0, 1, 0, 0, 0, 0], "truncated": [0, 0, 0, 1, 0, 0]}
    steps = ja.Steps([10, 11, 20, 21, 30, 31], None, np.ones(6), **flags).with_successors()
    assert steps.next_observation.tolist() == [11, 11, 21, 0, 31, 0]
    assert steps.valid.tolist() == [1, 1, 1, 0, 1, 0]
    assert steps.is_first.tolist() == [1, 0, 1, 0, 1, 0]
    chex.assert_trees_all_equal(steps.with_successors(), steps)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"observation": {"eye": np.zeros((2, 4))}}, r"observation\['eye'\].*\(3,\).*\(2, 4\)"),
        ({"observation": np.zeros((4, 2))}, r"observation.*final observation.*x\[:-1\]"),
        ({"reward": np.zeros((3, 1))}, r"reward.*\(3, 1\).*Drop the last axis"),
        ({"observation": [np.arange(3.0)] * 3}, r"observation.*np\.stack"),
        ({"valid": True}, "valid.*never broadcast"),
        ({"action": np.array([0, 2**40, 0])}, "action.*fit int32"),
        ({"terminated": [0.99, 0.99, 0]}, "terminated.*not discounts"),
        ({"next_observation": np.zeros((3, 2))}, "next_observation.*like observation"),
    ],
)
def test_bad_fields_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        ja.Steps(ZEROS, ZEROS, ZEROS, FLAGS).replace(**changes)


def test_steps_are_values():
    buffer = np.zeros(1024, np.float32)
    steps = ja.Steps(buffer, None, buffer, buffer > 0)
    buffer += 1
    assert not steps.observation.any()
    with pytest.raises(AttributeError, match="replace"):
        steps.reward = buffer
    chex.assert_trees_all_equal(pickle.loads(pickle.dumps(steps)), steps)
    blank = jax.tree.map(jnp.ones_like, steps)
    chex.assert_trees_all_equal(
        serialization.from_bytes(blank, serialization.to_bytes(steps)), steps
    )
    assert "reward=float32[1024]" in repr(steps)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_from_episodes_keeps_them_apart_and_pads(wrap):
    episodes = [episode([1, 2], terminated=False), episode([]), episode([3])]
    steps = wrap(lambda each: ja.Steps.from_episodes(each, capacity=5))(episodes)
    assert steps.reward.tolist() == [1, 2, 3, 0, 0]
    assert steps.truncated.tolist() == [0, 1, 0, 0, 0]
    assert steps.terminated.tolist() == [0, 0, 1, 0, 0]
    assert steps.is_first.tolist() == [1, 0, 1, 0, 0]
    assert steps.valid.tolist() == [1, 1, 1, 0, 0]


def test_from_episodes_names_the_episode_at_fault():
    one = episode([1, 2])
    with pytest.raises(ValueError, match=r"capacity.*4 steps.*episode 1"):
        ja.Steps.from_episodes([one, one], capacity=3)
    with pytest.raises(ValueError, match=r"episode 1.*observation.*float32\[3\]"):
        ja.Steps.from_episodes([one, one.replace(observation=np.zeros((2, 3)))])
    with pytest.raises(ValueError, match=r"episode 2.*extra.*extras"):
        ja.Steps.from_episodes([one, one, one.replace(extras=np.zeros(2))])
    with pytest.raises(ValueError, match=r"episode 0.*flatten"):
        ja.Steps.from_episodes([random_steps(0, (2, 2))])


@pytest.mark.parametrize(
    "move",
    [
        lambda steps: ja.flatten_batch({"nested": steps}, 2)[0]["nested"],
        lambda steps: ja.pack_history(steps, 1).trim().pack(steps),
        lambda steps: ja.minibatches(jax.random.key(0), steps, 2),
        lambda steps: next(iter(ja.ArrayDataset(steps, 6, shuffle_key=jax.random.key(0)))),
    ],
)
def test_whatever_moves_rows_stores_is_first(move):
    steps = random_steps(0, (12, 5))
    moved = move(steps)
    np.testing.assert_array_equal(moved.is_first, steps.is_first.ravel()[moved.action])


def test_episodes_may_hold_random_keys():
    keys = jax.random.split(jax.random.key(0), 3)
    parts = [episode([1, 2], extras=keys[:2]), episode([3], extras=keys[2:])]
    assert (ja.Steps.from_episodes(parts, capacity=5).extras[:3] == keys).all()


@pytest.mark.parametrize("shape", [(3,), (3, 3)])
def test_a_list_that_could_be_steps_or_columns_gets_a_warning(shape):
    zeros, items = np.zeros(shape), [jnp.zeros(shape)] * 3
    with pytest.warns(UserWarning, match="observation.*read as a column"):
        steps = ja.Steps(items, None, zeros, zeros)
    with pytest.warns(UserWarning, match="extras.*read as a column"):
        steps.replace(extras=items)
    ja.pack_history(steps.replace(extras=tuple(items), info=items[:2]), 0.9)


def test_replace_shares_the_leaves_that_it_keeps():
    for steps in (episode([1, 2]), jax.device_get(episode([1, 2]))):
        changed = steps.replace(extras=np.zeros(2))
        assert changed.observation is steps.observation and changed.valid is steps.valid
    with pytest.raises(TypeError, match=r"replace.*rewards"):
        steps.replace(rewards=steps.reward)


def test_minibatches_across_time_and_lanes_keep_the_true_starts():
    ids, key = np.arange(12).reshape(4, 3), jax.random.key(0)
    steps = ja.Steps(ids, None, np.zeros((4, 3)), terminated=ids == 4)
    found = jax.jit(lambda steps: ja.minibatches(key, steps, 2, batch_dims=2))(steps)
    assert sorted(found.observation[found.is_first].tolist()) == [0, 1, 2, 7]
    chex.assert_trees_all_equal(found, ja.minibatches(key, ja.flatten_batch(steps, 2)[0], 2))
