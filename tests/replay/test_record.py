"""Random sequences of calls, against a plain record of the episodes."""

from collections import Counter

import jax
import numpy as np
import pytest

import jaxagents as ja
from tests.replay.record import LANES, ROWS, OnDevice, Record, assert_rows, nearly_wrapped, rollout

BATCH, BEFORE, LENGTH, N, STACK, HORIZON = 40, 1, 3, 3, 3, 4


def check_transitions(batch, record, exponent, pad, seen):
    b, chances = jax.device_get(batch), record.chances(exponent)
    for i in range(BATCH):
        if not b.valid[i]:
            assert not any(x[i].any() for x in jax.tree.leaves(b._replace(indices=None)))
            continue
        step = record.by_number[b.action[i]]
        run = record.run_from(step, N)
        frames = record.stack(step, STACK, pad)
        later = [*frames, *(s.observation for s in run[1:]), run[-1].successor]
        assert np.array_equal(b.observation["x"][i], frames)
        assert np.array_equal(b.next_observation["x"][i], later[-STACK:])
        reward = sum(0.5**k * s.reward for k, s in enumerate(run))
        assert np.allclose(b.reward[i], reward, atol=1e-6)
        assert b.discount[i].tolist() == [0.5 ** len(run) * (not run[-1].terminated)] * 2
        assert b.extras["latent"][i] == step.latent
        assert np.isclose(b.probabilities[i], chances[step.number])
        seen["stack over a lost life"] += bool(not step.is_first and not step.previous.next)
        seen["successor apart"] += bool(step.next and not step.next.starts_from(step, 0))


def check_goals(found, starts, record, seen, stack=None, pad="zeros"):
    goals, distances = jax.device_get(found)
    for step, goal, distance in zip(starts, goals["x"], distances, strict=True):
        if step is None or not record.holds(step):
            assert distance == 0 and not goal.any()
            seen["start gone"] += 1
            continue
        run = record.run_from(step, HORIZON)
        frames = [record.stack(s, stack - 1, pad) if stack else [] for s in run]
        if distance == 0:
            assert None in frames and not goal.any()
        else:
            assert 1 <= distance <= len(run)
            due = [*frames[distance - 1], run[distance - 1].successor]
            assert np.array_equal(goal, due if stack else due[0])
            seen["goal at the run's end"] += distance == len(run) < HORIZON


def next_rows(everything, cursors, lanes, count):
    """The next `count` rows of these lanes, each of which has got to its own place."""
    times = cursors[lanes] + np.arange(count)[:, None]
    cursors[lanes] += count
    return jax.tree.map(lambda x: x[times, lanes], everything)


def whole_windows(sample, record):
    """The stretch of a lane that each window across episodes must be, found by its steps."""
    lanes, total = [record.lane(lane) for lane in range(LANES)], BEFORE + LENGTH
    windows = []
    for numbers in np.asarray(sample.steps.action).T:
        if not numbers.any():
            windows.append([None] * total)
            continue
        row = np.flatnonzero(numbers)[0]
        step = record.by_number[numbers[row]]
        start = lanes[step.lane].index(step) - row
        assert 0 <= start <= ROWS - total
        windows.append(lanes[step.lane][start : start + total])
    return windows


@pytest.mark.parametrize(
    ("kind", "shared", "exponent", "first", "pad"),
    [
        pytest.param(OnDevice, True, 0.5, True, "zeros", marks=pytest.mark.optimized),
        (OnDevice, False, None, True, "edge"),
        (ja.HostReplay, True, None, False, "edge"),
        (ja.HostReplay, False, 0.5, False, "zeros"),
    ],
)
def test_every_verb_agrees_with_the_record(kind, shared, exponent, first, pad):
    rng, (everything, is_first) = np.random.default_rng(0), rollout(0, 600, first)
    options = {"priority_exponent": exponent, "share_observations": shared}
    replay = kind(ja.ReplayBuffer(ROWS * LANES + 1, LANES, **options), everything)
    replay.state = nearly_wrapped(replay.state)
    record, cursors, samples, seen = Record(shared), np.zeros(LANES, int), [], Counter()
    for turn in range(120):
        count = rng.choice([1, 1, 1, 2, 2, 2, 2, 14]) if turn > 4 else 1
        some = rng.permutation(LANES)[:2] if count == 2 else None
        lanes, key = np.arange(LANES) if some is None else some, jax.random.key(turn)
        steps, starts = next_rows((everything, is_first), cursors, lanes, count)
        given = rng.choice([0, 0.5, 3, -1, np.nan], steps.shape) if exponent else None
        replay.add(steps, priorities=given, lanes=some)
        record.add(steps, starts, given, lanes)

        # Write back through a sample from some adds ago.
        if samples:
            indices, windows, cross = samples[rng.integers(max(len(samples) - 8, 0), len(samples))]
            starts = [window[BEFORE] for window in windows]
            latent = rng.integers(10**6, size=(BEFORE + LENGTH, BATCH), dtype=np.int32)
            if skipped := BEFORE * (turn % 3 == 0):
                replay.set_extras(indices, {"latent": latent[skipped:]}, before=0)
            else:
                replay.set_extras(indices, {"latent": latent})
            for window, values in zip(windows, latent.T, strict=True):
                for step, value in zip(window[skipped:], values[skipped:], strict=True):
                    if step:
                        step.latent = value
            options = {"stack": STACK, "pad": pad} if turn % 2 else {}
            found = replay.sample_future(key, indices, horizon=HORIZON, clip=turn % 2, **options)
            check_goals(found, starts, record, seen, **options)
            if exponent and not cross:
                new = rng.choice([0, 0.25, 2, 5, -1, np.nan, np.inf], BATCH)
                replay.set_priorities(indices, new)
                pairs = zip(new, starts, strict=True)
                updates = [(p, s) for p, s in pairs if s and record.holds(s) and 0 <= p < np.inf]
                for priority, step in sorted(updates, key=lambda pair: pair[0]):
                    step.priority, record.largest = priority, max(record.largest, priority)

        held, chances = record.held(), record.chances(exponent)
        assert replay.size() == len(held)
        assert replay.can_sample(len(held) or 1) == bool(chances)
        assert_rows(replay.to_steps(), map(record.lane, range(LANES)), marks_cuts=True)

        sizes = {"num_windows": BATCH, "length": LENGTH, "before": BEFORE}
        sample = replay.sample(key, **sizes, pad=pad)
        numbers = np.asarray(sample.steps.action)[BEFORE]
        due = [chances[number] for number in numbers] if chances else 0
        np.testing.assert_allclose(sample.probabilities, due, rtol=1e-5)
        windows = [
            record.window(record.by_number[x], BEFORE, LENGTH) if x else [None] * (BEFORE + LENGTH)
            for x in numbers
        ]
        assert_rows(sample.steps, windows, pad=pad)
        samples.append((sample.indices, windows, False))

        rows = rng.integers(-2, len(held) + 2, BATCH)
        sample = replay.windows(rows, length=LENGTH, before=BEFORE, pad=pad)
        nothing = [None] * (BEFORE + LENGTH)
        windows = [
            record.window(held[i], BEFORE, LENGTH) if 0 <= i < len(held) else nothing for i in rows
        ]
        assert_rows(sample.steps, windows, pad=pad)
        assert sample.importance_weights().tolist() == [any(window) for window in windows]
        samples.append((sample.indices, windows, False))

        # One key draws the same steps, so each is known to be valid just if its frames are held.
        batch = replay.sample_transitions(key, BATCH, discount=0.5, n=N, stack=STACK, pad=pad)
        usable = [x and x * bool(record.stack(record.by_number[x], STACK, pad)) for x in numbers]
        assert batch.action.tolist() == usable
        seen["frames gone"] += usable.count(0)
        check_transitions(batch, record, exponent, pad, seen)

        sample = replay.sample(key, **sizes, cross_episodes=True)
        windows = whole_windows(sample, record)
        assert_rows(sample.steps, windows, marks_cuts=True)
        for window, chance in zip(windows, sample.probabilities.tolist(), strict=True):
            assert all(window) == any(window) == (chance > 0)
        seen["whole windows"] += sum(map(all, windows))
        samples.append((sample.indices, windows, True))

    assert cursors.min() > 20 * ROWS
    assert (seen.pop("stack over a lost life") > 0) == first
    assert len(seen) == 5 and min(seen.values()) > 50
