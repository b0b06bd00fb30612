from operator import itemgetter

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxagents as ja
from tests.oracles import assert_windows, find_runs, random_steps
from tests.replay.record import nearly_wrapped

KEY = jax.random.key(0)


def stream(values, **flags):
    return ja.Steps(
        None, np.int32(values), np.zeros(len(values)), np.zeros(len(values), bool), **flags
    )


def filled(values, capacity, **options):
    buffer = ja.ReplayBuffer(capacity, 1, **options)
    return buffer, buffer.add(buffer.init(stream(values)), stream(values))


def pairs(buffer, state):
    windows = jax.device_get(buffer.sample(state, KEY, num_windows=200, length=2).steps)
    return set(map(tuple, windows.action.T[windows.valid[1]].tolist()))


@pytest.mark.parametrize("exponent", [None, 0.5])
@pytest.mark.parametrize("first", [None, 0.1])
@pytest.mark.optimized
def test_without_successors_the_buffer_equals_a_list_over_many_wraps(exponent, first):
    rng, rows, lanes = np.random.default_rng(0), 7, 3
    everything = jax.device_get(random_steps(0, (400, lanes), hole=0.2, first=first))
    everything = jax.device_get(everything.replace(action=everything.action + 1))
    s = jax.device_get(everything.replace(is_first=everything.is_first))
    buffer = ja.ReplayBuffer(rows * lanes + 1, lanes, priority_exponent=exponent)
    state, add = nearly_wrapped(buffer.init(everything)), jax.jit(buffer.add, donate_argnums=0)
    end, priority, largest, samples = 0, {}, 1.0, []
    for turn in range(50):
        start, end = end, end + rng.choice([0, 1, 1, 3, 3, 17])
        state = add(state, jax.tree.map(itemgetter(slice(start, end)), everything))
        priority |= dict.fromkeys(s.action[start:end].ravel(), largest)
        kept = jax.tree.map(itemgetter(slice(0, end)), s)
        valid = kept.valid & (kept.valid[::-1].cumsum(0)[::-1] <= rows)  # Each lane's newest.
        held = kept.action[valid].tolist()
        if exponent and samples:
            old = samples[rng.integers(max(len(samples) - 3, 0), len(samples))]
            new = rng.choice([0, 0.5, 2, turn, -1, np.nan, np.inf], 8)
            state = buffer.set_priorities(state, jax.tree.map(lambda x: x[:8], old.indices), new)
            updates = [
                (a, p)
                for a, p in zip(old.steps.action[1, :8].tolist(), new, strict=True)
                if a in held and 0 <= p < np.inf
            ]
            priority |= dict(sorted(updates))
            largest = max([largest, *(p for _, p in updates)])

        sample = buffer.sample(state, jax.random.key(turn), num_windows=3000, length=4, before=1)
        samples.append(sample)
        weights = np.array([priority[a] ** (exponent or 0) for a in held])
        assert buffer.can_sample(state, len(held) or 1) == weights.any()
        assert not buffer.can_sample(state, len(held) + 1)
        if not weights.any():
            assert not sample.steps.valid.any()
            continue
        table = np.stack([kept.action, kept.terminated, kept.truncated, kept.is_first], -1)
        runs = find_runs(kept.terminated, kept.truncated, valid, kept.is_first)
        assert_windows(sample.steps, [[table[r].tolist() for r in run] for run in runs], before=1)
        chex.assert_tree_all_finite(sample.steps)
        drawn, chances = np.asarray(sample.steps.action[1]), weights / weights.sum()
        np.testing.assert_allclose(
            sample.probabilities, chances[np.searchsorted(held, drawn)], rtol=1e-5
        )
        counts = (drawn[:, None] == held).sum(0)
        assert (abs(counts - 3000 * chances) <= 5 * (3000 * chances) ** 0.5).all()
    assert end > 15 * rows


def test_known_windows(x64):
    assert pairs(*filled(range(6), 4)) == {(2, 3), (3, 4), (4, 5)}
    buffer, state = filled([1, 2], 8, priority_exponent=1.0)
    assert pairs(buffer, buffer.add(state, stream([100]))) == {(1, 2), (2, 100)}
    added = buffer.add(state, stream([100], is_first=[True]))
    assert pairs(buffer, added) == {(1, 2)}
    chex.assert_trees_all_equal_shapes_and_dtypes(added, buffer.init(stream([1])))


@pytest.mark.parametrize("exponent", [None, 1.0])
def test_an_empty_buffer_gives_invalid_windows(exponent):
    buffer = ja.ReplayBuffer(4, 1, priority_exponent=exponent)
    state = buffer.init(jax.eval_shape(lambda: stream([1])))
    sample = buffer.sample(state, KEY, num_windows=3, length=2)
    assert not buffer.can_sample(state)
    assert not sample.steps.valid.any()
    assert sample.importance_weights(0.5).tolist() == [0, 0, 0]
    if exponent:
        assert not pairs(buffer, buffer.set_priorities(state, sample.indices, jnp.ones(3)))


def test_a_truncated_row_keeps_its_successor_or_turns_invalid():
    steps = ja.Steps([10, 11, 20, 21], None, np.ones(4), [0] * 4, [0, 1, 0, 0])
    buffer = ja.ReplayBuffer(4, 1)

    def stacks(steps):
        state = buffer.add(buffer.init(steps), steps)
        w = buffer.sample(state, KEY, num_windows=50, length=2, before=1).steps.with_successors()
        return set(
            map(
                tuple, np.stack([*w.observation[:2], w.next_observation[1]], 1)[w.valid[1]].tolist()
            )
        )

    assert stacks(steps) == {(0, 10, 11), (0, 20, 21)}
    known = steps.replace(next_observation=[11, 12, 21, 22])
    assert stacks(known) == {(0, 10, 11), (10, 11, 12), (0, 20, 21), (20, 21, 22)}


@pytest.mark.optimized
def test_zero_priorities_are_never_drawn_after_a_million_updates():
    buffer, state = filled(range(5000), 5000, priority_exponent=1.0)
    every = buffer.sample(state, KEY, num_windows=100_000, length=1)
    rows = every.steps.action[0]
    assert len(np.unique(rows)) == 5000
    for key in jax.random.split(KEY, 11):
        state = buffer.set_priorities(
            state, every.indices, 10 ** jax.random.uniform(key, rows.shape, minval=-6, maxval=6)
        )
    state = buffer.set_priorities(
        state, every.indices, np.where(rows % 999 == 0, 1e-4 * np.asarray(rows + 999), 0)
    )
    sample = buffer.sample(state, KEY, num_windows=100_000, length=1)
    drawn, counts = np.unique(sample.steps.action, return_counts=True)
    assert drawn.tolist() == list(range(0, 5000, 999))
    np.testing.assert_allclose(counts / 100_000, np.arange(1, 7) / 21, rtol=0.05)
    expected = (sample.steps.action[0] / 999 + 1) ** -0.4
    np.testing.assert_allclose(sample.importance_weights(0.4), expected, rtol=1e-5)


@pytest.mark.parametrize("exponent", [None, 0.6])
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(("shape", "lanes"), [((1, 1), None), ((1, 4), None), ((5, 2), [3, 1])])
@pytest.mark.slow
def test_a_donated_add_and_a_sample_copy_nothing(exponent, shared, shape, lanes):
    options = {"priority_exponent": exponent, "share_observations": shared}
    buffer = ja.ReplayBuffer(10**6, 4 if lanes else shape[1], **options)
    steps = random_steps(0, shape)
    steps = steps.replace(next_observation=steps.observation)

    def both(state, steps):
        state = buffer.add(state, steps, lanes=lanes)
        sample = buffer.sample(state, KEY, num_windows=8, length=4)
        if exponent:
            state = buffer.set_priorities(state, sample.indices, sample.steps.reward[0])
        return state, sample

    compiled = (
        jax.jit(both, donate_argnums=0).lower(jax.eval_shape(buffer.init, steps), steps).compile()
    )
    assert compiled.memory_analysis().temp_size_in_bytes < 50_000


def test_bad_input_is_named_and_leaves_the_state_whole():
    with pytest.raises(ValueError, match=r"capacity.*num_lanes=8"):
        ja.ReplayBuffer(7, 8)
    buffer, state = filled([1, 2], 4)
    for steps, message in [
        (stream([3], extras=np.ones(1)), r"extra.*extras"),
        (stream([3]).replace(action=np.ones(1)), r"action.*int32.*float32"),
        (random_steps(0, (2, 2)), r"\[T, 1\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            jax.jit(buffer.add, donate_argnums=0)(state, steps)
    with pytest.raises(ValueError, match="state"):
        ja.ReplayBuffer(8, 1).add(state, stream([3]))
    with pytest.raises(ValueError, match="priority_exponent"):
        buffer.set_priorities(state, None, [1.0])
    assert pairs(buffer, state) == {(1, 2)}


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg", "philox2x32"])
def test_any_kind_of_key_draws_afresh_and_a_seed_is_refused(impl):
    buffer, state = filled(range(1000), 1000)
    keys = [jax.random.key(0, impl=impl), jax.random.key(1, impl=impl)]
    keys += list(jax.random.split(keys[0]))
    draws = np.concatenate(
        [buffer.sample(state, key, num_windows=250, length=1).steps.action[0] for key in keys]
    )
    assert 590 < len(np.unique(draws)) < 675  # 1000 (1 - 1/e), within four deviations.
    with pytest.raises(TypeError, match="key: expected a random key"):
        buffer.sample(state, 0, num_windows=1, length=1)


def test_settings_may_be_numpy_or_jax_numbers(x64):
    for exponent in (np.float64(0.5), jnp.float32(0.5)):
        buffer, state = filled([1, 2], np.array(4), priority_exponent=exponent)
        assert buffer == ja.ReplayBuffer(4, 1, priority_exponent=0.5)
        assert pairs(buffer, state) == {(1, 2)}
    sample = buffer.sample(state, KEY, num_windows=2, length=1)
    with pytest.raises(TypeError, match=r"sample\.indices"):
        buffer.set_priorities(state, sample, [1.0, 1.0])
    with pytest.raises(ValueError, match="exponent: expected shape"):
        sample.importance_weights(np.ones((2, 1)))
