"""Several actors in one replay: `lanes`, and the cut where an add does not follow on."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxagents as ja
from tests.replay.record import OnDevice, counting

KEY = jax.random.key(0)
each_kind = pytest.mark.parametrize("kind", [OnDevice, ja.HostReplay])


def played(actor, start):
    time = start + np.arange(4.0)
    seen = 1000 * actor + time
    return ja.Steps(seen, None, np.ones(4), time < 0, next_observation=seen + 1, is_first=time == 0)


@each_kind
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("own_lanes", [False, True])
def test_actors_that_add_in_turn_are_never_stitched(kind, shared, own_lanes):
    replay = kind(ja.ReplayBuffer(100, 1 + own_lanes, share_observations=shared), played(0, 0))
    for start in (0, 4, 8):
        for actor in (0, 1):
            replay.add(played(actor, start), lanes=actor if own_lanes else None)
    b = jax.device_get(replay.sample_transitions(KEY, 300, discount=0.5, n=3))
    time = b.observation % 1000
    steps = np.minimum(12 - time if own_lanes else 4 - time % 4, 3)
    assert len(np.unique(b.observation)) == 24
    np.testing.assert_array_equal(b.next_observation, b.observation + steps)
    np.testing.assert_array_equal([b.reward, b.discount], [2 - 2 * 0.5**steps, 0.5**steps])


@pytest.mark.parametrize(
    ("dtype", "successor", "start", "goes_on"),
    [
        (np.float32, [1, 1e-9], [1 + 1e-6, -1e-7], True),
        (np.float32, [1, 0], [1, 1e-4], False),
        (np.float32, [1e6, 0], [1e6, 0.5], False),
        (np.float32, [np.nan, np.inf], [np.nan, np.inf], True),
        (np.float32, [np.inf, 1], [np.inf, 2], False),
        (np.float32, [1, 1], [np.nan, 1], False),
        (np.float32, [1, 1], [np.inf, 1], False),
        (np.float16, [1, 100], [1.001, 100], True),
        (np.float16, [1, 100], [1.01, 100], False),
        (jnp.bfloat16, [1, 100], [1.008, 100], True),
        (np.int32, [2**30, 0], [2**30 + 1, 0], False),
        (np.complex64, [1j, 0], [2j, 0], False),
        (bool, [1, 0], [1, 0], True),
    ],
)
@each_kind
def test_a_run_goes_on_over_rounding_and_nothing_more(kind, dtype, successor, start, goes_on):
    def row(seen, later):
        seen, later = np.array([[seen], [later]]).astype(dtype)
        return ja.Steps(seen, None, [1.0], [False], next_observation=later)

    replay = kind(ja.ReplayBuffer(2, 1), row(start, start))
    replay.add(row([0, 0], successor))
    replay.add(row(start, [0, 0]))
    assert np.asarray(replay.to_steps().truncated).ravel().tolist() == [not goes_on, False]


def test_keys_and_successors_of_another_dtype_are_compared_too():
    keys = jax.random.split(KEY, 4)
    steps = ja.Steps(
        (keys[:3], [1, 2, 3]), None, np.ones(3), [0] * 3, next_observation=(keys[1:], [2.0, 3, 4])
    )
    replay = OnDevice(ja.ReplayBuffer(3, 1), steps)
    replay.add(steps[:1])
    replay.add(steps[1:2])
    replay.add(steps[2:].replace(observation=(keys[:1], [3])))
    assert replay.to_steps().truncated.ravel().tolist() == [False, True, False]


@each_kind
def test_bad_lanes_are_named_and_add_nothing(kind):
    steps = jax.tree.map(lambda x: np.stack([x, x], 1), counting(2))
    replay = kind(ja.ReplayBuffer(12, 3), steps)
    for lanes, error, message in [
        (None, ValueError, r"\[T, 3\] rows.*lanes="),
        ([1, 1], ValueError, r"lanes: expected distinct numbers from 0 to 2, found \[1, 1\]"),
        ([0, 3], ValueError, "from 0 to 2"),
        (jnp.array([-1, 0]), ValueError, "from 0 to 2"),
        ([0, 1, 2], ValueError, "each of the 2 columns"),
        ([True, False], TypeError, "flatnonzero"),
    ]:
        with pytest.raises(error, match=message):
            replay.add(steps, lanes=lanes)
    assert replay.size() == 0


def test_lanes_may_be_traced_and_constant_ones_need_no_callback():
    steps = jax.tree.map(lambda x: np.stack([x, x], 1), counting(2))
    buffer = ja.ReplayBuffer(12, 3)
    state, add, constant = buffer.init(steps), jax.jit(buffer.add), jnp.array([2, 0])
    held = buffer.to_steps(add(state, steps, lanes=[2, 0]))
    assert held.valid.sum(0).tolist() == [2, 0, 2]
    program = jax.make_jaxpr(lambda state: buffer.add(state, steps, lanes=constant))(state)
    assert "callback" not in str(program)
    with pytest.raises(Exception, match="lanes: expected distinct numbers"):
        jax.block_until_ready(add(state, steps, lanes=[2, 2]))
