import errno
import json
import os
import pathlib
import re
import shutil
import subprocess
import sys
import tracemalloc

import jax
import numpy as np
import pytest

import jaxagents as ja
from jaxagents.data.minari import draft
from tests import oracles

minari = pytest.importorskip("minari")
pytest.importorskip("h5py")
spaces = pytest.importorskip("gymnasium.spaces")
pytest.importorskip("pyarrow")
pytest.importorskip("PIL")
pytest.importorskip("filelock")

pytestmark = [
    pytest.mark.usefixtures("root"),
    pytest.mark.filterwarnings("ignore::UserWarning:minari"),
]
formats = pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
all_formats = pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
OLD_MINARI = minari.__version__.startswith("0.5.")
BOX, CHOICE = spaces.Box(-np.inf, np.inf, (2,)), spaces.Discrete(3)
SPECS = {
    "observation_spec": ja.specs.from_gymnasium(BOX),
    "action_spec": ja.specs.from_gymnasium(CHOICE),
}


def buffer(length, seed=0, **changes):
    rng = np.random.default_rng(seed)
    last = np.arange(length) == length - 1
    fields = {
        "observations": rng.standard_normal((length + 1, 2), np.float32),
        "actions": rng.integers(3, size=length),
        "rewards": rng.random(length),
        "terminations": last & (seed % 2 == 0),
        "truncations": last & (seed % 3 == 0),
    }
    return minari.data_collector.EpisodeBuffer(**fields | changes)


def record(buffers, data_format="hdf5", name="made-v0", space=BOX):
    """A data set written by Minari alone."""
    return minari.create_dataset_from_buffers(
        name, buffers, observation_space=space, action_space=CHOICE, data_format=data_format
    )


def walk(length):
    seen = np.arange(2 * length + 2, dtype=np.float32).reshape(-1, 2)
    zeros = np.zeros(length, np.int32)
    return ja.Steps(seen[:-1], zeros, zeros + 1.0, zeros, next_observation=seen[1:])


def assert_same(found, expected):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), found, expected)


def files(root):
    return {path: path.is_file() and path.read_bytes() for path in root.rglob("*")}


@formats
def test_loads_what_minari_wrote_in_the_order_of_its_ids(data_format, x64):
    buffers = [buffer(1 + seed % 5, seed) for seed in range(12)]
    record(buffers, data_format)
    steps = jax.device_get(ja.data.from_minari("made-v0"))
    runs = oracles.runs_of(steps)
    assert steps.valid.all() and steps.is_first.sum() == 12
    for run, due in zip(runs, buffers, strict=True):
        rows = np.ravel(run)
        assert_same(steps.observation[rows], due.observations[:-1])
        assert_same(steps.next_observation[rows], due.observations[1:])
        assert_same(steps.action[rows], due.actions.astype(np.int64 if x64 else np.int32))
        assert_same(steps.reward[rows], due.rewards.astype(np.float64 if x64 else np.float32))
        assert_same(steps.terminated[rows], due.terminations)
        assert steps.truncated[rows[-1]] == (due.truncations[-1] or not due.terminations[-1])


@all_formats
def test_nested_lanes_round_trip_exactly(data_format, x64):
    rng, shape = np.random.default_rng(0), (9, 2)
    nest = {"z": spaces.Box(0, 255, (32, 32, 3), np.uint8), "on": spaces.Box(0, 1, (2,), bool)}
    nest["a"] = spaces.Tuple([spaces.Box(-1, 1, (), np.float64), spaces.MultiBinary((2, 3))])
    moves = spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 5])])
    seen_spec, action_spec = map(ja.specs.from_gymnasium, (spaces.Dict(nest), moves))

    def draw(spec):
        values = rng.uniform(spec.minimum, spec.maximum, (10, 2, *spec.shape))
        return (values if spec.dtype.kind == "f" else values.round()).astype(spec.dtype)

    seen, action = (ja.specs.map_specs(draw, spec) for spec in (seen_spec, action_spec))
    seen["a"][0][4] = np.nan
    observation, action = jax.tree.map(lambda x: x[:-1], (seen, action))
    steps = ja.Steps(
        observation,
        action,
        rng.random(shape),
        **oracles.random_flags(rng, shape, end=0.15, hole=0.2),
        next_observation=jax.tree.map(lambda x: x[1:], seen),
        is_first=rng.random(shape) < 0.2,
    )
    specs = {"observation_spec": seen_spec, "action_spec": action_spec}
    dataset = ja.data.to_minari(steps, "lab/arm/nested-v0", **specs, data_format=data_format)
    runs = oracles.runs_of(steps)
    assert [len(episode) for episode in dataset] == [len(run) for run in runs]
    assert list(minari.list_local_datasets()) == ["lab/arm/nested-v0"]
    assert minari.namespace.list_local_namespaces() == ["lab", "lab/arm"]

    rows = tuple(np.concatenate(runs).T)
    due = jax.tree.map(lambda x: x[rows], jax.device_get(steps))
    first = np.concatenate([np.arange(len(run)) == 0 for run in runs])
    due = due.replace(
        is_first=first, truncated=due.truncated | np.roll(first, -1) & ~due.terminated
    )
    assert_same(ja.data.from_minari("lab/arm/nested-v0"), due)


def pictures(shape, name="observation"):
    """Two steps with noise for observations or actions, and their specs."""
    pixels = np.random.default_rng(0).integers(256, size=(3, *shape), dtype=np.uint8)
    successors = {"next_observation": pixels[1:]} if name == "observation" else {}
    steps = walk(2).replace(**{name: pixels[:-1]}, **successors)
    return steps, SPECS | {f"{name}_spec": ja.specs.BoundedArraySpec(shape, np.uint8, 0, 255)}


@all_formats
@pytest.mark.parametrize(("shape", "loss"), [((32, 32), 20), ((32, 33, 3), 60)])
def test_pixels_are_compressed_when_asked(shape, loss, data_format):
    steps, specs = pictures(shape)
    options = {"jpeg_encoding": True, "data_format": data_format}
    loaded = ja.data.from_minari(ja.data.to_minari(steps, "jpeg-v0", **specs, **options))
    assert (
        0
        < np.abs(np.asarray(loaded.observation, int) - np.asarray(steps.observation)).mean()
        < loss
    )


@pytest.mark.parametrize(
    ("shape", "name", "data_format"),
    [
        ((32, 32, 1), "observation", "hdf5"),
        ((32, 32, 2), "observation", "arrow"),
        ((32, 32, 4), "action", "hdf5"),
        ((32, 65_501), "observation", "hdf5"),
        ((32, 32), "action", "parquet"),
    ],
)
def test_what_jpeg_cannot_hold_is_refused_and_written_without_it(shape, name, data_format):
    steps, specs = pictures(shape, name)
    specs["data_format"] = data_format
    # Since 0.6, Minari takes other channels than RGB for no image, and stores them exactly.
    no_image = len(shape) == 3 and not OLD_MINARI
    if not no_image:
        with pytest.raises(ValueError, match=f"{name}_spec: .*jpeg_encoding=False"):
            ja.data.to_minari(steps, "jpeg-v0", **specs, jpeg_encoding=True)
    dataset = ja.data.to_minari(steps, "jpeg-v0", **specs, jpeg_encoding=no_image)
    assert_same(getattr(ja.data.from_minari(dataset), name), getattr(steps, name))


def test_hdf5_holds_actions_as_jpeg():
    steps, specs = pictures((32, 32), "action")
    dataset = ja.data.to_minari(steps, "jpeg-v0", **specs, jpeg_encoding=True)
    assert 0 < np.abs(dataset[0].actions.astype(int) - np.asarray(steps.action)).mean() < 20


@formats
def test_rewards_and_flags_may_be_columns(data_format):
    plain = [buffer(n, n) for n in (1, 2, 3)]
    names = ("rewards", "terminations", "truncations")
    columns = [
        buffer(n, n, **{name: getattr(each, name)[:, None] for name in names})
        for n, each in enumerate(plain, 1)
    ]
    due, dataset = ja.data.from_minari(record(plain)), record(columns, data_format, "columns-v0")
    assert_same(ja.data.from_minari(dataset), due)
    assert_same(*ja.data.stream_minari(dataset, capacity=6), due)


def test_nan_rewards_load_with_one_warning():
    dataset = record([buffer(2), *[buffer(2, rewards=[1.0, np.nan])] * 2])
    stream = ja.data.stream_minari(dataset, capacity=2)
    for read in (lambda: ja.data.from_minari(dataset), lambda: [*stream, *stream][-1]):
        with pytest.warns(UserWarning, match="episode 1 of 'made-v0': .* step 1 is NaN") as caught:
            assert np.isnan(read().reward[-1])
        assert len(caught) == 1
    clean = dataset.filter_episodes(lambda episode: not np.isnan(episode.rewards).any())
    assert ja.data.from_minari(clean).reward.shape == (2,)


def test_subsets_keep_their_order_and_may_be_empty():
    dataset = record([buffer(n, n) for n in (1, 2, 3)])
    steps = ja.data.from_minari(minari.MinariDataset(dataset.storage, np.array([2, 0])))
    assert_same(steps.reward, np.float32([*dataset[2].rewards, *dataset[0].rewards]))
    nothing = dataset.filter_episodes(lambda episode: False)
    assert ja.data.from_minari(nothing).observation.shape == (0, 2)
    assert list(ja.data.stream_minari(nothing, capacity=4)) == []


def test_stored_values_outrank_a_narrower_space_and_the_first_episode():
    seen = np.full((2, 2), 0.1)
    dataset = record([buffer(1, observations=seen, rewards=[1]), buffer(1, rewards=[0.1])])
    with jax.enable_x64(True):
        steps = jax.device_get(ja.data.from_minari(dataset))
    assert steps.observation[0].tolist() == [0.1, 0.1] and steps.reward.tolist() == [1, 0.1]


def test_long_episodes_are_exact_or_refused(root):
    for data_format, length in (("hdf5", 40_000), ("arrow", 32_767)):
        steps = walk(length)
        dataset = ja.data.to_minari(steps, f"{data_format}-v0", **SPECS, data_format=data_format)
        assert_same(ja.data.from_minari(dataset).next_observation, steps.next_observation)
    with pytest.raises(ValueError, match=r"episode 0 .* at most 32,767 steps, found 32768"):
        ja.data.to_minari(walk(32_768), "long-v0", **SPECS, data_format="arrow")
    dataset = record([buffer(3), buffer(40_000), buffer(5)], "arrow")
    if not OLD_MINARI:
        due = buffer(40_000).observations[1:]
        np.testing.assert_array_equal(ja.data.from_minari(dataset).next_observation[3:-5], due)
        # The same files from an older Minari may hold their rows out of order.
        path = dataset.storage.data_path / "metadata.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"minari_version": "0.5.4"}))
    for subset in (dataset, minari.MinariDataset(dataset.storage, np.array([1]))):
        with pytest.raises(ValueError, match=r"episode 1 of 'made-v0'.* 40000 steps.*over 32,767"):
            ja.data.from_minari(subset)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"observations": np.zeros((3, 2))}, r"observations: expected shape \(4, 2\)"),
        ({"observations": np.zeros((4, 1))}, r"observations: expected shape \(4, 2\)"),
        ({"actions": np.zeros(1, int)}, r"actions: expected shape \(3,\)"),
        ({"actions": np.full(3, 2**40)}, "actions: expected values that fit int32"),
        ({"actions": np.full(3, 0.5)}, "actions: expected values that fit int32"),
        ({"rewards": np.full(3, 1e300)}, "rewards: expected values that fit float32"),
        ({"rewards": np.full(3, 2**24 + 1)}, "rewards: expected values that fit float32"),
        ({"actions": np.full(3, 1 + 0j)}, "actions: expected real numbers"),
        ({"terminations": np.array([0, 1, 0])}, "terminations: .* one at step 1 of 3"),
        ({"truncations": np.array([0, 0, 2])}, "truncations: .* found 2"),
        ({"truncations": np.zeros(1, bool)}, "truncations: expected shape"),
    ],
)
def test_a_bad_episode_is_refused_by_id(changes, cause):
    dataset = record([buffer(2), buffer(3, **changes)])
    with pytest.raises(ValueError, match=f"episode 1 of 'made-v0': {cause}"):
        ja.data.from_minari(dataset)


@formats
def test_lengths_must_agree_with_the_metadata(data_format):
    storage = record([buffer(2), buffer(3)], data_format).storage
    storage.update_episode_metadata([{"total_steps": 4}], [1])
    with pytest.raises(ValueError, match=r"episode 1 .* 4 steps, as its metadata says, found 3"):
        ja.data.from_minari("made-v0")
    storage.update_episode_metadata([{"total_steps": 3}], [1])
    storage.update_metadata({"total_episodes": 1})
    with pytest.raises(ValueError, match="5 steps, as its metadata says, found 2"):
        ja.data.stream_minari("made-v0", capacity=8)
    storage.update_metadata({"total_episodes": 3})
    with pytest.raises(ValueError, match="episode 2 of 'made-v0': expected files"):
        ja.data.from_minari("made-v0")


def test_a_lost_arrow_file_shifts_no_episode(root):
    record([buffer(2, seed) for seed in range(3)], "arrow")
    next(root.glob("made-v0/data/1/*.arrow")).unlink()
    with pytest.raises(ValueError, match="episode 1 of 'made-v0': expected files"):
        ja.data.from_minari("made-v0")


@pytest.mark.parametrize(
    ("data_format", "name"),
    [("hdf5", "metadata.json"), ("hdf5", "main_data.hdf5"), ("arrow", "1/metadata.json")],
)
def test_a_damaged_file_is_named(data_format, name, root):
    record([buffer(2), buffer(3)], data_format)
    path = root / "made-v0/data" / name
    whole = path.read_bytes()
    versions = [whole[: len(whole) // 2], b"", b"\xff\xfe", b"[]", b"null", b"{}"]
    if path.suffix == ".json":
        entries = json.loads(whole)
        needed = {"total_steps", "total_episodes", "data_format", "dataset_id", "minari_version"}
        for key in entries.keys() & (needed | {"observation_space", "action_space"}):
            changes = [entries | {key: value} for value in (None, 1.5, -1, 7, [])]
            changes.append({other: entries[other] for other in entries.keys() - {key}})
            versions += [json.dumps(change).encode() for change in changes]
    for version in [*versions, None]:
        path.unlink() if version is None else path.write_bytes(version)
        for read in (ja.data.from_minari, lambda x: list(ja.data.stream_minari(x, capacity=9))):
            with pytest.raises(ValueError, match=f"(?s)'made-v0'.*{re.escape(str(path))}"):
                read("made-v0")
    minari.delete_dataset("made-v0")
    assert ja.data.to_minari(walk(2), "made-v0", **SPECS).total_steps == 2


@all_formats
@pytest.mark.parametrize("is_jpeg", [False, True])
def test_images_load_where_the_metadata_does_not_say_how_they_are_stored(is_jpeg, data_format):
    steps, specs = pictures((32, 32, 3))
    specs |= {"data_format": data_format, "jpeg_encoding": is_jpeg}
    made = ja.data.to_minari(steps, "a-v0", **specs)
    due, path = ja.data.from_minari(made), made.storage.data_path / "metadata.json"
    metadata = json.loads(path.read_text())
    del metadata["jpeg_encoding"]
    path.write_text(json.dumps(metadata))
    for dataset in ("a-v0", minari.load_dataset("a-v0")):
        assert_same(ja.data.from_minari(dataset), due)
    longer = ja.data.to_minari(steps, "a-v0", **specs, append=True)
    assert_same(ja.data.from_minari(longer)[2:].observation, due.observation)


def test_infos_line_up_with_their_steps():
    def infos(rows):
        return {"arm": {"at": np.arange(rows)}, "won": np.arange(rows) == rows - 1}

    # With the reset's info first, as Minari's collector has it, and without.
    dataset = record([buffer(2, infos=infos(3)), buffer(3, infos=infos(3))])
    assert ja.data.from_minari(dataset).info is None
    steps = ja.data.from_minari(dataset, info=True)
    assert steps.info["arm"]["at"].tolist() == [1, 2, 0, 1, 2]
    assert steps.info["won"].tolist() == [0, 1, 0, 0, 1]
    (chunk,) = ja.data.stream_minari(dataset, capacity=5, info=["won"])
    assert_same(chunk.info, {"won": steps.info["won"]})


@pytest.mark.parametrize(
    ("first", "second", "keys", "cause"),
    [
        ({"note": ["a", "b"]}, {}, True, r"episode 0 .*infos\['note'\]: .*List the keys"),
        ({"n": np.ones(2)}, {}, True, r"episode 1 .*infos\['n'\]: .*found none"),
        ({"n": np.ones(2)}, {"n": np.ones(5)}, True, r"episode 1 .*infos\['n'\]: .*shape \(1,\)"),
        ({"n": np.ones(2, int)}, {"n": np.full(2, 0.5)}, True, "episode 1 .*found 0.5"),
        ({"n": np.ones(2)}, {}, ["m"], r"info: expected keys out of \['n'\], found 'm'"),
        ({"n": np.ones(2)}, {}, "n", "info: expected a list of keys"),
    ],
)
def test_infos_that_fit_no_array_are_named(first, second, keys, cause):
    dataset = record([buffer(1, infos=first), buffer(1, infos=second)])
    with pytest.raises((ValueError, TypeError), match=cause):
        ja.data.from_minari(dataset, info=keys)


@formats
def test_observation_keys_leave_out_text(data_format):
    seen = {"task": ["go", "stop"], "at": np.float32([[1, 2], [3, 4]])}
    space = spaces.Dict(task=spaces.Text(5), at=BOX)
    dataset = record([buffer(1, observations=seen)], data_format, space=space)
    (chunk,) = ja.data.stream_minari(dataset, capacity=1, observation_keys=["at"])
    for steps in (chunk, ja.data.from_minari(dataset, observation_keys=["at"])):
        assert_same(steps.next_observation, {"at": seen["at"][1:]})
    with pytest.raises(ValueError, match=r"observation_keys: .*'at'.*found 'image'"):
        ja.data.from_minari(dataset, observation_keys=["image"])


def test_an_interrupted_pass_is_not_taken_for_the_end(monkeypatch):
    dataset = record([buffer(2)] * 3)
    chunks = iter(ja.data.stream_minari(dataset, capacity=2))

    def interrupt(ids):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(dataset.storage, "get_episodes", interrupt)
        next(chunks)
    with pytest.raises(RuntimeError, match="interrupted"):
        next(chunks)


def test_what_is_no_numeric_local_data_set_is_refused():
    words = buffer(1, observations={"task": ["go", "stop"]})
    dataset = record([words], space=spaces.Dict(task=spaces.Text(5)))
    with pytest.raises(ValueError, match=r"episode 0 .*observations\['task'\].* a Text space"):
        ja.data.from_minari(dataset)
    with pytest.raises(ValueError, match="none named 'absent-v0'"):
        ja.data.from_minari("absent-v0")
    with pytest.raises(TypeError, match="a MinariDataset or its id, found list"):
        ja.data.from_minari([])


def test_only_a_long_load_shows_a_bar_and_none_compiles(capsys, monkeypatch, caplog):
    dataset = record([buffer(n) for n in (7, 11, 13)])
    monkeypatch.setattr("jaxagents.data.minari.reading._QUIET_SECONDS", 1e6)
    with jax.log_compiles():
        ja.data.to_minari(ja.data.from_minari(dataset), "copy-v0", **SPECS)
    assert "Compiling" not in caplog.text and "3/3" not in capsys.readouterr().err
    monkeypatch.setattr("jaxagents.data.minari.reading._QUIET_SECONDS", 0)
    ja.data.from_minari(dataset)
    assert "3/3" in capsys.readouterr().err


@formats
def test_chunks_hold_whole_episodes_in_every_pass(data_format):
    dataset = record([buffer(n, n) for n in (3, 2, 5, 1, 3, 2)], data_format)
    stream = ja.data.stream_minari(dataset, capacity=5)
    chunks = jax.tree.map(lambda *x: np.stack(x), *stream)
    assert len(stream) == 4 and chunks.valid.sum(1).tolist() == [5, 5, 4, 2]
    assert_same(jax.tree.map(lambda x: x[chunks.valid], chunks), ja.data.from_minari(dataset))
    assert not any(x[~chunks.valid].any() for x in jax.tree.leaves(chunks))
    iterator = ja.dataset_iterator(stream)
    assert_same(jax.lax.scan(lambda it, _: ja.get_next(it), iterator, length=4)[1], chunks)
    with pytest.raises(ValueError, match=r"capacity: .* 5 steps of episode 2 .*found 4"):
        ja.data.stream_minari(dataset, capacity=4)


def test_streaming_takes_flat_memory():
    def peak(count):
        dataset = record([buffer(10_000)] * count, name=f"flat-v{count}")
        tracemalloc.start()
        for _ in ja.data.stream_minari(dataset, capacity=10_000):
            pass
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(30) < 1.5 * peak(3)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"next_observation": None}, "expected a next_observation"),
        ({"next_observation": np.ones((3, 2))}, "episode 0 .* step 0's next_observation"),
        ({"action": np.array([0, 0, 3]), "truncated": [0, 1, 0]}, r"episode 1 \(from row 2\)"),
        ({"action": np.full(3, 0.5)}, "action: expected values that fit int64, found 0.5"),
        ({"action": np.zeros((3, 1), int)}, r"action: expected rows of shape \(\)"),
        ({"action": {"arm": np.zeros(3, int)}}, "action: expected rows .* found dict"),
        ({"extras": np.ones(3)}, r"steps.replace\(extras=None\)"),
        (
            {"reward": np.ones((3, 2)), "reward_axes": 1},
            r"steps.reward.*one number.*\(2,\).*Minari",
        ),
        ({"valid": np.zeros(3, bool)}, "at least one valid row"),
    ],
)
def test_steps_that_would_change_are_refused_and_leave_nothing(changes, cause, root):
    with pytest.raises(ValueError, match=cause):
        ja.data.to_minari(walk(3).replace(**changes), "lab/bad-v0", **SPECS)
    assert not files(root)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dataset_id": "unversioned"}, "an id such as"),
        ({"dataset_id": "../outside-v0"}, "an id such as"),
        ({"data_format": "csv"}, "data_format: expected one of"),
        ({"overwrite": "no"}, "overwrite: expected True or False"),
        ({"action_spec": {"a/b": SPECS["action_spec"]}}, "action_spec: .* found 'a/b'"),
        ({"action_spec": {"arm": SPECS["action_spec"]}}, r"action: expected the fields \['arm'\]"),
        ({"action_spec": CHOICE}, "from_gymnasium"),
        ({"action_spec": ja.specs.ArraySpec((0,), int), "data_format": "arrow"}, "one element"),
        ({"action_spec": {"arm": {}}, "data_format": "arrow"}, "one element"),
    ],
)
def test_bad_options_are_refused(options, cause, root):
    with pytest.raises((ValueError, TypeError), match=cause):
        ja.data.to_minari(walk(3), **{"dataset_id": "bad-v0"} | SPECS | options)
    assert not files(root)


def test_writing_is_host_only():
    with pytest.raises(TypeError, match="host only"):
        jax.jit(lambda steps: ja.data.to_minari(steps, "traced-v0", **SPECS))(walk(3))


@formats
def test_overwriting_is_asked_for_and_all_or_nothing(data_format, root, monkeypatch):
    def write(steps, name="lab-v1/old-v0", **options):
        return ja.data.to_minari(steps, name, **SPECS, data_format=data_format, **options)

    write(walk(2))
    before = files(root)
    with pytest.raises(ValueError, match=r"already exists.*overwrite=True"):
        write(walk(3))
    with pytest.raises(ValueError, match="not a data set"):
        write(walk(3), "lab-v1", overwrite=True)
    with pytest.raises(ValueError, match="episode 1"):
        write(walk(3).replace(action=[0, 0, 9], truncated=[1, 0, 0]), overwrite=True)

    def rename(path, target, real=pathlib.Path.rename):
        if path.name == "draft":
            raise KeyboardInterrupt
        return real(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pathlib.Path, "rename", rename)
        write(walk(3), overwrite=True)
    assert files(root) == before
    assert write(walk(10_000), overwrite=True).total_steps == 10_000
    assert json.loads((root / "lab-v1/old-v0/data/metadata.json").read_text())["dataset_size"] > 0
    assert not list(root.rglob(".*"))


def spoil(monkeypatch, damage):
    """Calls `damage(folder)` once a draft is complete, as a disk that fails silently would."""

    def sync(folder, real=draft.sync):
        real(folder)
        damage(folder)

    monkeypatch.setattr(draft, "sync", sync)


def swap(pattern, old, new):
    def damage(folder):
        (path,) = (path for path in folder.glob(pattern) if old in path.read_bytes())
        path.write_bytes(path.read_bytes().replace(old, new))

    return damage


@all_formats
def test_a_draft_that_reads_back_changed_replaces_nothing(data_format, root, monkeypatch):
    steps = walk(3).replace(reward=[1, 1, 0.123], truncated=[1, 0, 0])
    seen = np.random.default_rng(0).random((4, 2), np.float32)
    steps = steps.replace(observation=seen[:-1], next_observation=seen[1:])
    ja.data.to_minari(walk(2), "old-v0", **SPECS)
    before, rows = files(root), f"**/*.{data_format}"
    damages = {
        "values differ": swap(rows, seen[-1, 1].tobytes(), bytes(4)),
        "episodes' values differ": swap(rows, np.float32(0.123).tobytes(), bytes(4)),
        "total_episodes differs": swap("*.json", b'episodes": 2', b'episodes": 1'),
        "observation_space differs": swap("*.json", b"float32", b"float64"),
        "Cause: ": lambda folder: os.truncate(max(folder.glob(rows)), 100),
    }
    if data_format != "hdf5":
        damages["episode 1: its id or total_steps"] = swap("1/*.json", b'steps": 2', b'steps": 1')
    for cause, damage in damages.items():
        for name in ("old-v0", "lab/new-v0"):
            with (
                monkeypatch.context() as patch,
                pytest.raises(OSError, match=f"read back.*{cause}"),
            ):
                spoil(patch, damage)
                ja.data.to_minari(steps, name, **SPECS, data_format=data_format, overwrite=True)
            assert files(root) == before


def test_a_jpeg_that_still_decodes_is_found_changed(root, monkeypatch):
    def damage(folder):
        (path,) = folder.glob("0/*.arrow")
        data = bytearray(path.read_bytes())
        table = data.index(b"\xff\xdb\x00\x43")  # The first frame's quantisation table.
        data[table + 5] *= 2
        path.write_bytes(data)

    steps, specs = pictures((32, 32))
    spoil(monkeypatch, damage)
    with pytest.raises(OSError, match="values differ"):
        ja.data.to_minari(steps, "jpeg-v0", **specs, data_format="arrow", jpeg_encoding=True)
    assert not files(root)


FAILING_WRITES = """
import resource
from tests.data.test_minari import SPECS, ja, minari, np, walk

buffers, hard = minari.data_collector.EpisodeBuffer, resource.getrlimit(resource.RLIMIT_FSIZE)[1]

def limited(**episode):
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000 if episode["id"] == 5 else hard, hard))
    return buffers(**episode)

minari.data_collector.EpisodeBuffer = limited
steps = walk(100).replace(truncated=np.arange(100) % 10 == 9)
for data_format in ("arrow", "parquet", "hdf5"):
    try:
        ja.data.to_minari(steps, "old-v0", **SPECS, data_format=data_format, overwrite=True)
    except OSError:
        print(data_format, flush=True)
"""


def test_writes_that_fail_for_a_moment_replace_nothing(root):
    pytest.importorskip("resource")
    ja.data.to_minari(walk(2), "old-v0", **SPECS)
    before = files(root)
    # In a process of its own, which h5py may crash, leaving its hidden draft behind.
    command, project = [sys.executable, "-c", FAILING_WRITES], pathlib.Path(__file__).parents[2]
    result = subprocess.run(command, cwd=project, capture_output=True, text=True)
    refused = result.stdout.split()
    assert refused[:2] == ["arrow", "parquet"], result.stderr
    assert refused[2:] == ["hdf5"] or result.returncode < 0, result.stderr
    assert {root / "old-v0": False} | files(root / "old-v0") == before
    assert list(minari.list_local_datasets()) == ["old-v0"]


@all_formats
def test_a_disk_without_room_is_refused(data_format, root, monkeypatch):
    seen = np.random.default_rng(0).random((201, 4000), np.float32)
    steps = walk(200).replace(
        observation=seen[:-1], next_observation=seen[1:], truncated=np.arange(200) % 20 == 19
    )
    options = SPECS | {"observation_spec": ja.specs.ArraySpec((4000,), np.float32)}

    def used():
        return sum(path.stat().st_size for path in root.rglob("*"))

    def write(size, real=shutil.disk_usage):
        monkeypatch.setattr(shutil, "disk_usage", lambda x: real(x)._replace(free=size - used()))
        return ja.data.to_minari(steps, "big-v0", **options, data_format=data_format)

    for size, subject in ((1000, "] data set"), (2 * seen.nbytes, "episode . of data set")):
        with pytest.raises(OSError, match=f"{subject} 'big-v0': expected .* bytes free") as caught:
            write(size)
        assert caught.value.errno == errno.ENOSPC and not files(root)
    assert write(3 * seen.nbytes).total_steps == 200


def test_writing_and_reading_back_take_flat_memory():
    def peak(count):
        seen = np.zeros((200 * count, 500), np.float32)
        ends = np.arange(len(seen)) % 200 == 199
        steps = walk(len(seen)).replace(observation=seen, next_observation=seen, truncated=ends)
        specs = SPECS | {"observation_spec": ja.specs.ArraySpec((500,), np.float32)}
        tracemalloc.start()
        ja.data.to_minari(steps, f"flat-v{count}", **specs)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(30) < 1.5 * peak(3)
