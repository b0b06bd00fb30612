import chex
import jax
import numpy as np
import pytest

import jaxagents as ja
from jaxagents.history.packed_order import packed_order
from tests.oracles import episode, random_steps, runs_of


def first_fit(runs, length, num_lanes):
    lanes = [[] for _ in range(num_lanes)]
    for run in sorted(runs, key=len, reverse=True):
        for lane in lanes:
            if sum(map(len, lane)) + len(run) <= length:
                lane.append(run)
                break
    return lanes


@pytest.mark.parametrize(("length", "num_lanes"), [(23, 9), (7, 5), (40, 2), (50, 3)])
def test_lanes_equal_first_fit_decreasing(length, num_lanes, x64, monkeypatch):
    if x64:  # The order that an accelerator would find.
        order = lambda flags: packed_order(flags.valid, flags.goes_on, "parallel")  # noqa: E731
        monkeypatch.setattr("jaxagents.history.lanes._order", order)
    arrange = jax.jit(lambda s: ja.to_lanes(s, length=length, num_lanes=num_lanes, check=False))
    for seed, (end, hole) in enumerate([(0.1, 0.1), (0.03, 0), (0.3, 0.1), (0.1, 1)]):
        steps = random_steps(seed, (23, 6), end, hole, first=0.05)
        lanes, s = arrange(steps), jax.device_get(steps)
        expected, kept = np.zeros((5, length, num_lanes), int), np.zeros((23, 6), bool)
        for b, lane in enumerate(first_fit(runs_of(steps), length, num_lanes)):
            rows = [(n + 1, p, row) for n, run in enumerate(lane) for p, row in enumerate(run)]
            for t, (segment, position, row) in enumerate(rows):
                expected[:, t, b] = 1, segment, position, s.action[row], s.is_first[row]
                kept[row] = True
        found = [lanes.valid, lanes.segment_ids, lanes.position, lanes.action, lanes.is_first]
        np.testing.assert_array_equal(found, expected)
        np.testing.assert_array_equal(lanes.pack(steps.action), expected[3])
        np.testing.assert_array_equal(lanes.unpack(lanes.reward), np.where(kept, s.reward, 0))


def test_it_opens_as_many_lanes_as_it_takes():
    steps = random_steps(0, (200,))
    used = [lane for lane in first_fit(runs_of(steps), 25, 200) if lane]
    lanes = ja.to_lanes(steps, length=25)
    chex.assert_shape(lanes.reward, (25, len(used)))
    assert lanes.valid.sum() == steps.valid.sum()
    chex.assert_shape(ja.to_lanes(episode([]), length=3).reward, (3, 0))
    with pytest.raises(TypeError, match=r"host only.*Pass num_lanes"):
        jax.jit(lambda s: ja.to_lanes(s, length=25))(steps)


def test_lanes_with_no_end_flags_stay_apart():
    steps = ja.Steps(None, None, [[1, 10], [2, 20]], np.zeros((2, 2), bool))
    lanes = ja.to_lanes(steps, length=4)
    ends = {"terminated": lanes.terminated, "truncated": lanes.truncated}
    returns = ja.discounted_returns(lanes.reward, discount=1, **ends)
    assert returns[:, 0].tolist() == [3, 2, 30, 20]
    assert lanes.replace(reward=returns).unpack(returns).tolist() == [[3, 30], [2, 20]]
    assert ja.pack_history(lanes, 1).returns.tolist() == [3, 30, 2, 20]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
@pytest.mark.parametrize(
    ("length", "message"), [(2, "episode from row 2 of lane 0.*found 3"), (4, "num_lanes.*5 steps")]
)
def test_a_run_that_does_not_fit_is_an_error(wrap, length, message):
    steps = ja.Steps.from_episodes([episode([1, 2]), episode([3, 4, 5])])
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=message):
        jax.block_until_ready(wrap(lambda s: ja.to_lanes(s, length=length, num_lanes=1))(steps))


def test_lanes_come_from_to_lanes_alone():
    with pytest.raises(TypeError, match="to_lanes"):
        ja.Lanes(None, None, [1.0], [True])
    assert type(ja.Lanes.from_flat(None, None, [1.0], lengths=[1])) is ja.Steps
