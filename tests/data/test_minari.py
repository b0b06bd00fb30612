import json
import pathlib
import tracemalloc

import jax
import numpy as np
import pytest

import jaxagents as ja
from tests import oracles

minari = pytest.importorskip("minari")
pytest.importorskip("h5py")
spaces = pytest.importorskip("gymnasium.spaces")
pytest.importorskip("pyarrow")

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")
formats = pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
BOX, CHOICE = spaces.Box(-np.inf, np.inf, (2,)), spaces.Discrete(3)
SPECS = {
    "observation_spec": ja.specs.from_gymnasium(BOX),
    "action_spec": ja.specs.from_gymnasium(CHOICE),
}


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    return tmp_path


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


@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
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


def test_pixels_are_compressed_when_asked():
    pixels = np.random.default_rng(0).integers(256, size=(3, 32, 32), dtype=np.uint8)
    steps = walk(2).replace(observation=pixels[:-1], next_observation=pixels[1:])
    specs = SPECS | {"observation_spec": ja.specs.BoundedArraySpec((32, 32), np.uint8, 0, 255)}
    loaded = ja.data.from_minari(ja.data.to_minari(steps, "jpeg-v0", **specs, jpeg_encoding=True))
    assert 0 < np.abs(np.asarray(loaded.observation, int) - pixels[:-1]).mean() < 20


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
    with pytest.raises(ValueError, match=r"episode 1 of 'made-v0'.* 40000 steps.*over 32,767"):
        ja.data.from_minari(dataset)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"observations": np.zeros((3, 2))}, r"observations: expected shape \(4, 2\)"),
        ({"observations": np.zeros((4, 1))}, r"observations: expected shape \(4, 2\)"),
        ({"actions": np.zeros(1, int)}, r"actions: expected shape \(3,\)"),
        ({"actions": np.full(3, 2**40)}, "actions: expected values that fit int32"),
        ({"actions": np.full(3, 0.5)}, "actions: expected values that fit int32"),
        ({"rewards": np.full(3, 1e300)}, "rewards: expected values that fit float32"),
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
    monkeypatch.setattr("jaxagents.data.minari_reading._QUIET_SECONDS", 1e6)
    with jax.log_compiles():
        ja.data.to_minari(ja.data.from_minari(dataset), "copy-v0", **SPECS)
    assert "Compiling" not in caplog.text and "3/3" not in capsys.readouterr().err
    monkeypatch.setattr("jaxagents.data.minari_reading._QUIET_SECONDS", 0)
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
