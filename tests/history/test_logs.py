import tracemalloc
import types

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
    with pytest.warns(UserWarning, match="3 such rows"):
        marked = ja.Steps.from_flat(**log, lengths=[6], episode_terminated=[True])
    assert marked.position.tolist() == [0, 1, 0, 1, 0, 0]
    assert marked.terminated.tolist() == [0, 0, 0, 0, 0, 1]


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


@pytest.mark.parametrize(
    "marks",
    [{"lengths": [2, 3]}, {"episode_ids": list("aabbb")}, {"truncated": [0, 1, 0, 0, 1]}],
)
@pytest.mark.parametrize("action", [None, {"arm": [1, 2, 3, 4, 5]}])
@pytest.mark.parametrize("finals", [0, 2])
def test_no_reward_is_zeros(marks, action, finals):
    seen, options = np.arange(5 + finals), marks | {"includes_final_observation": bool(finals)}
    due = ja.Steps.from_flat(seen, action, np.zeros(5), **options)
    chex.assert_trees_all_equal(ja.Steps.from_flat(seen, action, None, **options), due)


def test_any_mapping_is_a_dict_and_the_info_follows_its_rows():
    log = types.MappingProxyType({"a": ROWS, "in": types.MappingProxyType({"b": list(ROWS)})})
    steps = ja.Steps.from_flat(log, log, None, episode_ids=list("ababb"), info=log)
    rows = np.float32([0, 2, 1, 3, 4])
    for tree in (steps.observation, steps.action, steps.info):
        chex.assert_trees_all_equal(tree, {"a": rows, "in": {"b": rows}})


@pytest.mark.parametrize(
    ("flags", "due"),
    [([0, 0, 1, 0, 1], [1, 2, 4]), ([0, 1, 1, 0, 1, 1], [1, 2, 4, 5])],
    ids=["once", "on the last step too"],
)
def test_flags_alone_find_the_closing_rows(flags, due):
    seen = np.arange(len(flags))
    steps = ja.Steps.from_flat(seen, seen, None, truncated=flags, includes_final_observation=True)
    assert steps.next_observation.tolist() == due == (steps.action + 1).tolist()
    assert steps.truncated.tolist() == [x in (2, due[-1]) for x in due]


def test_flags_that_cannot_be_on_closing_rows_are_refused():
    with pytest.raises(ValueError, match=r"row 4, the log's last: .*an end flag.*episode_ids"):
        ja.Steps.from_flat(
            ROWS, ROWS, None, terminated=[0, 1, 0, 1, 0], includes_final_observation=True
        )


@pytest.mark.parametrize("flagged", [False, True])
def test_joined_logs_that_share_ids_follow_their_successors(flagged):
    seen = np.float32([0, 1, 10, 11, 12, 100, 101, 110])
    ends = np.array([0, 1, 0, 0, 1, 0, 1, 1]) * flagged
    with pytest.warns(UserWarning, match="next_observation: .*2 such rows.*row 1"):
        steps = ja.Steps.from_flat(
            seen,
            None,
            seen,
            episode_ids=[0, 0, 1, 1, 1, 0, 0, 1],
            terminated=ends,
            next_observation=seen + 1,
        )
    assert steps.observation.tolist() == steps.reward.tolist() == seen.tolist()
    assert steps.episode_index.tolist() == [0, 0, 1, 1, 1, 2, 2, 3]
    assert steps.terminated.tolist() == ends.tolist()


def test_ids_that_start_over_without_successors_get_a_warning():
    for lengths in ([2, 3, 4, 2], [3, 3, 3, 3], [1, 4, 4, 4]):
        with pytest.warns(UserWarning, match=f"episode_ids: .*over at row {sum(lengths[:2])}"):
            ja.Steps.from_flat(None, None, None, episode_ids=np.repeat([0, 1, 0, 1], lengths))
    ja.Steps.from_flat(None, None, None, episode_ids=[0, 1, 0, 1])


def test_ids_beside_floats_in_a_table_are_not_rounded_in_silence():
    table = pytest.importorskip("pandas").DataFrame({"p": [0.5] * 3, "id": [10**17 + 1] * 3})
    with pytest.warns(UserWarning, match=r"info\['id'\] at row 0.*float32"):
        ja.Steps.from_flat(None, None, None, lengths=[3], info=table)


def test_a_large_number_does_not_bring_a_memory_map_into_memory(tmp_path):
    wide = np.memmap(tmp_path / "log", np.float64, "w+", shape=(2**16, 256))
    wide[5, 0] = 1e5 + 0.1
    tracemalloc.start()
    ja.Steps.from_flat(wide, None, None, lengths=[len(wide)], host=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < wide.nbytes / 2


def ends_of(lengths):
    return np.isin(np.arange(sum(lengths)), np.cumsum(lengths) - 1)


def test_doubled_flags_are_named_and_true_short_episodes_are_not():
    with pytest.warns(UserWarning, match="consecutive rows at 4 of 4 ends"):
        ja.Steps.from_flat(None, None, None, terminated=ends_of([3, 1, 4, 1, 2, 1, 5, 1]))
    for lengths in ([1] * 9, [3, 1, 4, 2, 1, 1, 5, 6, 1, 2, 2]):
        steps = ja.Steps.from_flat(None, None, None, terminated=ends_of(lengths))
        assert steps.starts.sum() == len(lengths)


def test_terminal_episodes_of_one_length_are_named():
    lengths = [7] * 9 + [4]
    ends = ends_of(lengths)
    for marks in ({"terminated": ends}, {"lengths": lengths, "episode_terminated": [1] * 10}):
        with pytest.warns(UserWarning, match="terminated: .*9 of 10 that last exactly 7 steps"):
            ja.Steps.from_flat(None, None, None, **marks)
    assert ja.Steps.from_flat(None, None, None, terminated=ends, truncated=ends < 0).shape == (67,)


@pytest.mark.parametrize("final", [False, True])
@pytest.mark.parametrize(
    "marks", [{"lengths": [3, 3]}, {"episode_ids": list("aaabbb")}, {"truncated": [0, 0, 1] * 2}]
)
def test_a_dummy_first_row_is_named(marks, final):
    def read(dummy):
        action = np.float32([[dummy, dummy], [1, 2], [3, 4]] * 2)
        options = marks | {"includes_final_observation": final}
        return ja.Steps.from_flat(np.arange(6), action, [dummy, 1, 0] * 2, **options)

    with pytest.raises(ValueError, match=r"action at row 0: .*first row.*drop the first rows"):
        read(np.nan)
    with pytest.warns(UserWarning, match="action: .*first row.*drop the first rows"):
        read(0)


@pytest.mark.parametrize("marks", [{}, {"lengths": [3, 2]}, {"episode_ids": list("aaabb")}])
def test_a_last_episode_with_neither_flag_is_unfinished(marks):
    steps = from_rows(terminated=[0, 0, 1, 0, 0], truncated=[0] * 5, **marks)
    assert not steps.truncated.any() and steps.interrupted.tolist() == [0, 0, 0, 0, 1]
    episodes = ja.EpisodeTracker.init(1).update(steps)[1]
    assert episodes.returns[episodes.valid].tolist() == [3]


def test_each_of_several_environments_leaves_an_unfinished_episode():
    steps = from_rows(episode_ids=list("abacb"), terminated=[0, 0, 1, 0, 0], truncated=[0] * 5)
    episodes = ja.EpisodeTracker.init(1).update(steps)[1]
    assert episodes.returns[episodes.valid].tolist() == [2]
    assert steps.interrupted.tolist() == [0, 0, 0, 1, 1]


@pytest.mark.parametrize(
    "column",
    [1.7e9 + 0.05 * ROWS, 1.7e9 + 3600.5 * ROWS, 1.7e18 + 1e7 * ROWS, [5, 2**24 + 1.0, 9, 7, 1]],
    ids=["seconds", "hours", "nanoseconds", "id"],
)
def test_what_float32_would_spoil_is_named(column):
    table = np.stack([ROWS / 3, column], 1)
    with pytest.warns(UserWarning, match=r"info\['t'\] at row \d: .*float32 holds"):
        from_rows(lengths=[5], info={"t": table})
    with jax.enable_x64(True):
        assert from_rows(lengths=[5], info={"t": table}).info["t"].tolist() == table.tolist()


def test_measurements_of_any_size_are_rounded():
    table = np.random.default_rng(0).standard_normal((5, 4)) * [1e-9, 1e6, 1e12, 1e30]
    table = np.column_stack([table, 1 + 1e-12 * ROWS, np.full(5, 1e6 / 3), [np.inf] * 5])
    assert from_rows(lengths=[5], info=table).info.tolist() == np.float32(table).tolist()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reward": ["1", "2", "#DIV/0!", "4", "5"]}, "reward at row 2: .*'#DIV/0!'"),
        ({"action": np.array([1, 2, 3, "1,5", 5], object)}, "action at row 3: .*'1,5'"),
        ({"terminated": ["False", "no", "False", "False", "True"]}, "terminated at row 1: .*'no'"),
        ({"episode_ids": ["a", "a ", "a", "b", "b"]}, "episode_ids at row 1: .*'a '.*'a'"),
        ({"episode_ids": ["a 1", "a\xa01", "b", "b", "b"]}, "episode_ids at row 1: .*spaces"),
        ({"episode_ids": ["a", "a", "A", "b", "b"]}, "episode_ids at row 2: .*'A'.*'a'"),
        ({"episode_ids": ["a", "a", "b", " ", "b"]}, "episode_ids at row 3: .*missing"),
    ],
)
def test_typed_cells_are_named(changes, message):
    columns = dict(observation=None, action=None, reward=ROWS, episode_ids=list("aabbb"))
    with pytest.raises((TypeError, ValueError), match=message):
        ja.Steps.from_flat(**columns | changes)


def mapped(path, array):
    np.save(path, array)
    return np.load(path, mmap_mode="r")


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float64])
@pytest.mark.parametrize("layout", ["plain", "final", "interleaved", "successors"])
def test_a_memory_map_stays_on_disk_and_gives_the_same_steps(layout, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxagents._core.chunks._CHUNK_BYTES", 2**15)
    pixels = np.random.default_rng(0).integers(256, size=(403, 64, 64)).astype(dtype)
    frames, rows = mapped(tmp_path / "frames.npy", pixels), np.arange(400)
    marks = {"lengths": [150, 249, 1], "episode_terminated": [1, 0, 1]}
    options = {
        "plain": marks,
        "final": marks | {"includes_final_observation": True},
        "interleaved": {"episode_ids": rows % 3},
        "successors": marks | {"next_observation": frames[1:401]},
    }[layout]
    log = frames if layout == "final" else frames[:400], rows, None
    tracemalloc.start()
    steps = ja.Steps.from_flat(*log, **options, host=True).with_successors()
    steps = steps.replace(reward=steps.reward + 1)[:400]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < frames.size / 4
    assert all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(steps))
    uncopied = layout in ("plain", "successors") and dtype != np.float64
    assert np.shares_memory(steps.observation, frames) == uncopied
    due = ja.Steps.from_flat(*log, **options).with_successors()
    chex.assert_trees_all_equal(steps, due.replace(reward=due.reward + 1), strict=True)


def test_host_steps_compile_nothing(caplog):
    with jax.log_compiles():
        for length in (37, 41):
            rows = np.arange(length)
            steps = ja.Steps.from_flat(rows, rows, None, lengths=[length], host=True)
            assert steps.with_successors()[1:].valid.sum() == length - 2
    assert "Compiling" not in caplog.text
