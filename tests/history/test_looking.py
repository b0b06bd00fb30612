import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxagents as ja

ROW = np.arange(12).reshape(6, 2)
STEPS = ja.Steps(
    {"place": ROW, "pair": (jnp.zeros((6, 2, 3), jnp.bfloat16),)},
    -ROW,
    ROW / 2,
    terminated=ROW == 2,
    truncated=ROW == 7,
    valid=ROW != 4,
    extras=jax.random.split(jax.random.key(0), (6, 2)),
)


def test_a_line_a_lane_shows_the_boundaries():
    lines = str(STEPS).splitlines()
    assert lines[0] == "Steps [6, 2]" and "  reward=float32[6, 2]" in lines
    assert lines[-3].startswith("  1 terminated, 1 truncated, 1 invalid")
    assert lines[-2:] == ["  lane 0  >X_>..", "  lane 1  >..T>."]
    assert str(STEPS[:, 1]).endswith("lane 0  >..T>.")


def test_a_large_rollout_prints_short_and_one_without_values_prints_its_shapes():
    text = str(ja.Steps(None, None, np.zeros((5000, 300)), np.zeros((5000, 300), bool)))
    assert len(text) < 1500 and "4,920 more" in text and "292 more lanes" in text
    seen = [str(jax.eval_shape(lambda: STEPS)), str(jax.tree.map(jnp.size, STEPS))]
    jax.eval_shape(lambda steps: seen.append(str(steps)), STEPS)
    assert all(text.startswith("Steps(observation=") for text in seen)


def test_a_table_has_a_row_for_each_valid_step():
    frame = pytest.importorskip("pandas").DataFrame(STEPS.table())
    places = [0, 2, 6, 8, 10, 1, 3, 5, 7, 9, 11]
    assert frame["observation.place"].tolist() == (2 * frame.time + frame.lane).tolist() == places
    assert frame.groupby("episode").reward.sum().tolist() == [1, 12, 8, 10]
    assert frame["observation.pair.0"][3].shape == (3,) and frame.extras[0].shape == (2,)
    assert frame.index[frame.is_first].tolist() == [0, 2, 5, 9]


@pytest.mark.parametrize("steps", [STEPS, STEPS.flatten(), STEPS[1:]])
def test_an_episode_is_the_rows_of_its_index(steps):
    for index in range(4):
        rows, episode = np.asarray(steps.episode_index == index), steps.episode(index)
        chex.assert_trees_all_equal(episode.action, steps.action[rows])
        chex.assert_trees_all_equal(episode.is_first, steps.is_first[rows])
    with pytest.raises(ValueError, match="one of the 4 runs, found 4"):
        steps.episode(4)


def test_they_are_host_only():
    for look in (ja.Steps.table, lambda steps: steps.episode(0)):
        with pytest.raises(TypeError, match="host only"):
            jax.eval_shape(look, STEPS)


@pytest.mark.parametrize("change", [np.mean, lambda x: x.mean(1), np.int8])
def test_steps_whose_flags_were_made_numbers_still_print(change):
    steps = jax.tree.map(change, STEPS.replace(extras=None))
    assert str(steps) == repr(steps)
