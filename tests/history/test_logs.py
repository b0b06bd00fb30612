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
        ({"terminated": [0, 0, np.nan, 0, 0]}, "terminated at row 2.*nan"),
        ({"lengths": [5], "includes_final_observation": True}, "row 4.*episode 0.*closing row"),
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


def test_missing_cells_are_named():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"x": 0.5, "y": [0, 1, 2, None, 4]}, dtype="Float64")
    for name, column, place in [
        ("terminated", pd.array([False, None, False, False, True], "boolean"), " at row 1"),
        ("truncated", [0, 0, 0, np.nan, 0], " at row 3"),
        ("episode_ids", pd.array(["a", None, "b", "b", "b"], "string"), " at row 1"),
        ("episode_ids", np.ma.masked_equal([1, 1, 9, 2, 2], 9), " at row 2"),
        ("observation", frame, r"\['y'\] at row 3"),
        ("observation", pd.Series([ROWS, ROWS, None, ROWS, ROWS]), " at row 2"),
        ("action", [None, 1, 1, 1, 1], " at row 0"),
        ("reward", np.ma.masked_equal(ROWS, 4), " at row 4"),
        ("reward", [1, 1, None, 1, 1], " at row 2"),
    ]:
        columns = dict(observation=None, action=None, reward=ROWS, terminated=np.zeros(5))
        with pytest.raises(ValueError, match=f"{name}{place}: .*missing"):
            ja.Steps.from_flat(**columns | {name: column})


@pytest.mark.parametrize("name", ["observation", "action", "reward"])
def test_a_nan_gets_a_warning_with_its_row_in_the_log(name):
    columns = dict(observation=ROWS, action=ROWS, reward=ROWS) | {name: [0, np.nan, 0, np.nan, 0]}
    with pytest.warns(UserWarning, match=f"{name} at row 1: .*2 missing") as caught:
        ja.Steps.from_flat(**columns, episode_ids=list("ababb"))
    assert caught[0].filename == __file__


def test_a_successor_that_is_not_the_next_row_ends_the_episode():
    now = {"x": np.float32([[0, 5], [1, 5], [10, 5], [11, 5], [20, 5], [30, 5]]), "n": np.zeros(6)}
    then = {"x": np.float64([[1, 5], [2, 5], [11, 5], [12, 5], [21, 5], [31, 5]]), "n": np.zeros(6)}
    then["x"] *= 1 + 2e-7
    log = dict(observation=now, action=None, reward=np.ones(6), next_observation=then)
    with pytest.warns(UserWarning, match="2 such rows.*row 1"):
        steps = ja.Steps.from_flat(**log, terminated=[0, 0, 0, 1, 0, 0])
    assert steps.truncated.tolist() == [0, 1, 0, 0, 1, 1]
    assert steps.is_first.tolist() == [1, 0, 1, 0, 1, 1]
    flagged = ja.Steps.from_flat(**log, terminated=steps.terminated, truncated=steps.truncated)
    chex.assert_trees_all_equal(flagged, steps)
    assert ja.Steps.from_flat(**log, lengths=[6]).position.tolist() == list(range(6))


@pytest.mark.parametrize("unit", [np.uint8(1), np.float32(1e-12), np.float16(1)])
def test_a_jump_is_seen_at_any_scale(unit):
    now, then = (np.uint8(x) * unit for x in ([1, 2, 4], [2, 3, 5]))
    with pytest.warns(UserWarning, match="1 such rows"):
        steps = ja.Steps.from_flat(now, None, [1] * 3, truncated=[0] * 3, next_observation=then)
    assert steps.position.tolist() == [0, 1, 0]


@pytest.mark.parametrize("ids", [["run9", "run9", "run10"], [1, 1, 0], [7, 7, 3]])
def test_values_for_each_episode_are_read_by_id(ids):
    pd = pytest.importorskip("pandas")
    log = pd.DataFrame({"id": ids, "r": 1.0, "won": [False, True, False]})
    won = log.groupby("id").won.last()
    for ended in (won, won.to_frame(), won.to_dict()):
        steps = ja.Steps.from_flat(None, None, log.r, episode_ids=log.id, episode_terminated=ended)
        assert steps.terminated.tolist() == [0, 1, 0]


def test_a_series_that_may_be_out_of_order_gets_a_warning():
    pd = pytest.importorskip("pandas")
    log = pd.DataFrame({"id": ["run9", "run9", "run10"], "r": 1.0, "won": [False, True, False]})
    by_id = log.groupby("id", as_index=False).won.last()
    with pytest.warns(UserWarning, match="episode_terminated.*Index it by"):
        ja.Steps.from_flat(None, None, log.r, episode_ids=log.id, episode_terminated=by_id.won)
    with pytest.warns(UserWarning, match="lengths.*episode_ids"):
        ja.Steps.from_flat(None, None, log.r, lengths=log.groupby("id").size())
    ja.Steps.from_flat(None, None, log.r, lengths=pd.Series([2, 1]))


@pytest.mark.parametrize(
    "changes",
    [
        {"episode_ids": list("aaabb")},
        {"lengths": [2, 1]},
        {"lengths": [3, 2]},
        {"episode_starts": [1, 0, 0, 1, 0]},
        {},
        {"lengths": [2, 1], "terminated": [0, 0, 1, 0, 0], "reward": [1, 2, 0, 3, 0]},
        {"lengths": [2, 1], "reward": np.ma.masked_equal([1, 2, 9, 3, 9], 9)},
        {"episode_ids": list("ababa"), "order": [0, 3, 1, 4, 2]},
    ],
)
def test_closing_rows_hold_the_final_observations(changes):
    log = {"observation": [10, 11, 12, 20, 21], "action": [0, 1, None, 1, None]}
    log |= {"reward": [1, 2, np.nan, 3, np.nan], "terminated": [0, 1, np.nan, 0, np.nan]}
    changes = dict(changes)
    order = changes.pop("order", range(5))
    log = {name: [column[i] for i in order] for name, column in log.items()} | changes
    steps = ja.Steps.from_flat(**log, includes_final_observation=True)
    flags = {"terminated": [0, 1, 0], "truncated": [0, 0, 1], "is_first": [1, 0, 1]}
    expected = ja.Steps([10, 11, 20], [0, 1, 1], [1, 2, 3], next_observation=[11, 12, 21], **flags)
    chex.assert_trees_all_equal(steps, expected)


@pytest.mark.parametrize(
    "rows",
    [[{"x": 1.0}] * 5, [(0.0, 1.0)] * 5, [{"x": np.ones(2)}] * 5, [jax.numpy.ones(2)] * 5],
    ids=["dicts", "tuples", "dicts of arrays", "JAX arrays"],
)
def test_a_list_of_steps_is_told_to_be_stacked(rows):
    for build in (
        lambda x: ja.Steps.from_flat(x, None, ROWS, lengths=[5]),
        lambda x: ja.Steps(x, None, ROWS, ROWS < 0),
    ):
        with pytest.raises(ValueError, match=r"observation.*stack it: jax\.tree\.map"):
            build(rows)
        build(jax.tree.map(lambda *x: np.stack(x), *rows))
