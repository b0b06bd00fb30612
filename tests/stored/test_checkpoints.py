"""Every state that the library hands out goes through Orbax and comes back equal."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import jaxagents as ja
from tests.oracles import random_steps


def rollout(seed=0, lanes=2):
    return random_steps(seed, (6, lanes), hole=0)


def iterator(seed, size=2):
    dataset = ja.ArrayDataset(np.arange(3 * size), 2, shuffle_key=jax.random.key(seed), repeat=True)
    return ja.get_next(ja.dataset_iterator(dataset))[0]


def collector_state(seed, size=2):
    collector = ja.envs.GymnaxCollector(pytest.importorskip("gymnax").make("CartPole-v1")[0], size)
    return collector.init(jax.random.key(seed))


def replay_state(seed, size=2, exponent=0.5):
    buffer = ja.ReplayBuffer(4 * size, size, priority_exponent=exponent)
    return buffer.add(buffer.init(rollout(seed, size)), rollout(seed, size))


STATES = {
    "iterator": iterator,
    "dataset": lambda seed, size=2: ja.ArrayDataset(np.arange(3 * size) + seed, 2),
    "collector": collector_state,
    "moments": lambda seed, size=2: ja.RunningMoments.init(np.zeros(size)).update(
        rollout(seed, size).reward
    ),
    "tracker": lambda seed, size=2: ja.EpisodeTracker.init(size).update(rollout(seed, size))[0],
    "buffer": replay_state,
    "history": lambda seed, size=2: ja.pack_history(rollout(seed, size), 0.9 - seed / 2),
    "steps": rollout,
    "lanes": lambda seed, size=2: ja.to_lanes(rollout(seed, size), length=6, num_lanes=size),
}


def plain(state):
    is_key = lambda x: jnp.issubdtype(jnp.result_type(x), jax.dtypes.prng_key)  # noqa: E731
    return [jax.random.key_data(x) if is_key(x) else x for x in jax.tree.leaves(state)]


# gymnax mixes dtypes.
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=pytest.mark.lenient) if x == "collector" else x for x in STATES]
)
def test_a_state_comes_back_equal_and_only_as_itself(name, tmp_path):
    make, path = STATES[name], tmp_path / "state"
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, make(0))
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(path, make(1))
        assert jax.tree.structure(restored) == jax.tree.structure(make(0))
        chex.assert_trees_all_equal(plain(restored), plain(make(0)), strict=True)
        for other in (make(0, 3), STATES["tracker" if name == "moments" else "moments"](0)):
            with pytest.raises(ValueError, match=r"shape|structure"):
                checkpointer.restore(path, other)


# Flax cannot save the typed key in a collector's state.
@pytest.mark.parametrize("name", [name for name in STATES if name != "collector"])
def test_a_state_also_goes_through_flax(name):
    restored = serialization.from_bytes(STATES[name](1), serialization.to_bytes(STATES[name](0)))
    assert jax.tree.structure(restored) == jax.tree.structure(STATES[name](0))
    chex.assert_trees_all_equal(plain(restored), plain(STATES[name](0)))


@pytest.mark.parametrize(
    "states",
    [
        lambda: (replay_state(0), replay_state(0, exponent=None)),
        lambda: (replay_state(0), replay_state(0, exponent=0.6)),
        lambda: [
            ja.ReplayBuffer(8, 2).init(rollout().replace(extras=x))
            for x in (None, np.zeros((6, 2)))
        ],
        lambda: [ja.pack_history(rollout(), 1, features=[name]) for name in ("rewards", "returns")],
    ],
)
def test_a_state_with_other_fields_is_refused(states, tmp_path):
    states = states()
    with ocp.StandardCheckpointer() as checkpointer:
        for i in (0, 1):
            checkpointer.save(tmp_path / str(i), states[i])
            checkpointer.wait_until_finished()
            with pytest.raises(ValueError):
                checkpointer.restore(tmp_path / str(i), states[1 - i])
            with pytest.raises(ValueError):
                ja.restore(tmp_path / str(i), jax.eval_shape(lambda x: x, states[1 - i]))


def test_another_priority_exponent_is_named(tmp_path):
    saved, other = replay_state(0), replay_state(0, exponent=1e-5)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", saved)
    with pytest.raises(ValueError, match=r"priority_exponent: expected 1e-05.*found 0\.5"):
        ja.restore(tmp_path / "state", other)
    with pytest.raises(ValueError, match=r"priority_exponent: expected 0\.5.*found 1e-05"):
        serialization.from_bytes(saved, serialization.to_bytes(other))
