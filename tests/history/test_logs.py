import chex
import jax
import numpy as np
import pytest

import jaxagents as ja

ROWS = np.arange(5.0)
EXPECTED = {
    "terminated": [0, 1, 0, 0, 0],
    "truncated": [0, 0, 0, 0, 1],
    "is_first": [1, 0, 1, 0, 0],
}


def from_rows(**marks):
    return ja.Steps.from_flat(ROWS, ROWS, ROWS, **marks)


@pytest.mark.parametrize(
    "marks",
    [
        {"lengths": [2, 0, 3], "episode_terminated": [True, True, False]},
        {"episode_starts": [1, 0, 1, 0, 0], "terminated": [0, 1, 0, 0, 0]},
        {"episode_ids": list("bbaaa"), "episode_terminated": [1, 0]},
        {"episode_ids": np.array([5, 5, *[2**40 + 5] * 3]), "episode_terminated": [1, 0]},
        {"terminated": np.array([[0.0], [1], [0], [0], [0]])},
        {"terminated": np.uint8([0, 1, 0, 0, 0]), "truncated": np.float32([0, 0, 0, 0, 1])},
    ],
)
def test_every_way_to_mark_episodes_agrees(marks):
    chex.assert_trees_all_equal(from_rows(**marks), ja.Steps(ROWS, ROWS, ROWS, **EXPECTED))


def test_interleaved_ids_are_grouped_by_first_appearance():
    steps = from_rows(episode_ids=["10", "2", "10", "2", "2"], terminated=[0, 0, 1, 0, 0])
    order = ROWS[[0, 2, 1, 3, 4]]
    chex.assert_trees_all_equal(steps, ja.Steps(order, order, order, **EXPECTED))


def test_a_log_may_open_in_mid_episode():
    assert from_rows(episode_starts=[0, 0, 1, 0, 0]).is_first.tolist() == [0, 0, 1, 0, 0]


def test_final_observations_become_successors():
    observation = {"x": np.array([10, 11, 12, 99, 20, 21, 22])}
    steps = ja.Steps.from_flat(
        observation, None, np.ones((4, 1)), lengths=[2, 0, 2], includes_final_observation=True
    )
    assert steps.observation["x"].tolist() == [10, 11, 20, 21]
    assert steps.next_observation["x"].tolist() == [11, 12, 21, 22]


def test_an_empty_log():
    assert ja.Steps.from_flat([], [], [], lengths=[]).reward.shape == (0,)
    assert ja.Steps.from_flat([], [], [], terminated=[]).reward.shape == (0,)


@pytest.mark.parametrize(
    ("marks", "message"),
    [
        ({}, "one of lengths"),
        ({"lengths": [5], "episode_ids": [0] * 5}, "lengths and episode_ids"),
        ({"lengths": [2, 2]}, "lengths.*sum of 5.*found 4"),
        ({"lengths": [4, 2]}, "lengths.*episode 1"),
        ({"lengths": [6, -1]}, "episode 1.*-1"),
        ({"lengths": [2.5, 2.5]}, "episode 0.*whole"),
        ({"episode_starts": [0, 2]}, "episode_starts.*not indices"),
        ({"episode_ids": [1, 1, np.nan, 2, 2]}, "episode_ids.*row 2"),
        ({"episode_ids": list("aabbb"), "terminated": [0, 0, 1, 0, 0]}, "episode 'b'.*step 0"),
        ({"lengths": [5], "episode_terminated": [1, 1]}, "episode_terminated.*1 flags"),
        ({"terminated": [0, 0, np.nan, 0, 0]}, "terminated.*nan"),
        ({"lengths": [5], "includes_final_observation": True}, "6 rows.*episode 0"),
    ],
)
def test_bad_marks_are_named(marks, message):
    with pytest.raises(ValueError, match=message):
        from_rows(**marks)


def test_one_observation_too_many_names_the_fix():
    with pytest.raises(ValueError, match=r"episode 1.*includes_final_observation=True"):
        ja.Steps.from_flat(np.zeros(7), ROWS, ROWS, lengths=[2, 3])


def test_it_is_host_only():
    with pytest.raises(TypeError, match=r"host only.*ja\.Steps"):
        jax.jit(lambda x: ja.Steps.from_flat(x, x, x, lengths=[5]))(ROWS)


@pytest.mark.parametrize("flag", ["bool", "int64", "float64", "boolean", "Int8", "object"])
def test_pandas_columns(flag):
    pd = pytest.importorskip("pandas")
    columns = {"x": ROWS, "y": -ROWS, "id": list("bbaaa"), "cell": list(np.stack([ROWS, -ROWS], 1))}
    log = pd.DataFrame(columns | {"done": EXPECTED["terminated"]}, index=[9, 3, 3, 1, 0]).astype(
        {"done": flag}
    )
    observation = {"frame": log[["x", "y"]], "cell": log.cell}
    steps = ja.Steps.from_flat(
        observation, log.x, log[["x"]], episode_ids=log.id, terminated=log.done
    )
    pairs = np.stack([ROWS, -ROWS], 1)
    chex.assert_trees_all_equal(
        steps, ja.Steps({"frame": pairs, "cell": pairs}, ROWS, ROWS, **EXPECTED)
    )


def test_missing_pandas_cells_are_named():
    pd = pytest.importorskip("pandas")
    with pytest.raises((TypeError, ValueError), match="terminated"):
        from_rows(terminated=pd.array([False, None, False, False, True], "boolean"))
    with pytest.raises(ValueError, match=r"episode_ids.*row 1"):
        from_rows(episode_ids=pd.array(["a", None, "b", "b", "b"], "string"))
