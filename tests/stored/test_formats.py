"""What released code stored still opens, and its run goes on as it would have."""

import functools
import pickle
import pkgutil
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxagents as ja
from jaxagents import specs
from tests.stored import cases, collectors
from tests.stored.cases import CASES

pytestmark = pytest.mark.usefixtures("on_cpu")
FOLDERS = sorted(Path(__file__).parent.glob("v*"))
OLD_LAYOUTS, NEW_LAYOUTS = FOLDERS[:2], FOLDERS[2:]
each_release = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


# Format 3 changed their layout, so a key draws other rows. test_replay.py opens older ones.
REPLAY = re.compile("replay|shared|transitions|whole_windows")


def names_in(folder):
    return sorted(path.stem for path in folder.glob("pickles/*.pickle"))


def check(found, folder, group, tolerance):
    with np.load(folder / "expected.npz") as file:
        due = {key.split(":", 1)[1]: file[key] for key in file if key.startswith(f"{group}:")}
    assert found.keys() == due.keys()
    for path, x in due.items():
        compare = np.testing.assert_array_equal
        if x.dtype.kind == "f":
            compare = functools.partial(np.testing.assert_allclose, rtol=tolerance, atol=tolerance)
        compare(found[path], x, err_msg=path, strict=True)


@functools.cache
def fresh(name):
    """What a program would restore against: made by today's code, from another seed."""
    return CASES[name].make(1)


@functools.cache
def restored(folder, checkpoint):
    names = [name for name in names_in(folder) if CASES[name].checkpoint == checkpoint]
    return ja.restore(folder / checkpoint, {name: fresh(name) for name in names})


def opened(folder, name, form):
    if form == "orbax":
        return restored(folder, CASES[name].checkpoint)[name]
    return pickle.loads((folder / "pickles" / f"{name}.pickle").read_bytes())


def leaves_as_in_format_2(value):
    """A total is now two floats. The first is what was stored, and the second starts at zero."""
    leaves = cases.leaves(value)
    assert not any(x.any() for path, x in leaves.items() if ".lost" in path)
    return {
        re.sub(r"\._(count|mean|variance)\.value|(?<=_returns)\.value", old_name, path): x
        for path, x in leaves.items()
        if ".lost" not in path
    }


def old_name(match):
    return f".{match[1]}" if match[1] else ""


@pytest.mark.parametrize(
    ("folder", "name", "form"),
    [
        pytest.param(
            folder,
            name,
            form,
            id=f"{folder.name}-{name}-{form}",
            marks=[pytest.mark.lenient] if CASES[name].needs == "gymnax" else [],
        )
        for folder in FOLDERS
        for name in names_in(folder)
        if not (REPLAY.search(name) and folder in OLD_LAYOUTS)
        for form in (["pickle", "orbax"] if CASES[name].checkpoint else ["pickle"])
    ],
)
def test_it_opens_whole_and_the_run_goes_on(folder, name, form):
    case = CASES[name]
    if case.needs:
        pytest.importorskip(case.needs)
    value = opened(folder, name, form)
    assert type(value) is type(fresh(name))
    assert jax.tree.structure(value) == jax.tree.structure(fresh(name))
    leaves = leaves_as_in_format_2(value) if folder in OLD_LAYOUTS else cases.leaves(value)
    check(leaves, folder, f"{name} leaves", tolerance=0)
    check(cases.arrays(case.go_on(value)), folder, f"{name} results", tolerance=1e-5)


def test_every_case_has_fixtures():
    assert {name for folder in FOLDERS for name in names_in(folder)} == set(CASES)


@each_release
def test_pickled_functions_and_classes_are_todays(folder):
    stored = pickle.loads((folder / "callables.pickle").read_bytes())
    assert stored == {path: pkgutil.resolve_name(path) for path in stored}


@each_release
def test_the_spec_file_opens(folder):
    found = specs.tensor_spec.from_pbtxt_file(folder / "specs.pbtxt")
    assert repr(found) == repr(specs.from_spec(cases.FILE_SPECS))


@each_release
def test_the_minari_set_opens(folder, tmp_path, monkeypatch):
    pytest.importorskip("minari")
    shutil.copytree(folder / "minari-v0", tmp_path / "minari-v0")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    check(cases.arrays(cases.use_minari("minari-v0")), folder, "minari results", tolerance=0)


@pytest.mark.parametrize("folder", NEW_LAYOUTS, ids=lambda folder: folder.name)
@pytest.mark.parametrize("name", ["appended-hdf5-v0", "appended-arrow-v0"])
def test_a_minari_set_that_was_appended_to_opens(folder, name, tmp_path, monkeypatch):
    pytest.importorskip("minari")
    shutil.copytree(folder / name, tmp_path / name)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    check(cases.arrays(cases.use_appended(name)), folder, f"{name} results", tolerance=0)


@pytest.mark.parametrize("folder", NEW_LAYOUTS, ids=lambda folder: folder.name)
def test_a_snapshot_opens_and_its_replay_goes_on(folder):
    found = cases.arrays(cases.use_snapshot(folder / "replay.snapshot"))
    check(found, folder, "snapshot results", tolerance=1e-5)


@pytest.mark.lenient
def test_pickled_jax_collectors_of_format_2_go_on():
    """Commit cb912de wrote the file, with collectors like `walker` and `gymnax_collector`."""
    pytest.importorskip("gymnax")
    folder = FOLDERS[1]
    collectors = pickle.loads(folder.with_name("format_2_collectors.pickle").read_bytes())
    for collector, name in zip(collectors, ["collector_state", "gymnax_state"], strict=True):
        state = pickle.loads((folder / "pickles" / f"{name}.pickle").read_bytes())
        check(cases.arrays(cases.collect(collector, state)), folder, f"{name} results", 1e-5)


def in_its_suite(make):
    is_quick = make.__name__ in ("own", "gymnax", "gymnasium", "dm_env")
    return pytest.param(make, id=make.__name__, marks=[] if is_quick else [pytest.mark.suites])


def imported(make):
    if make is not collectors.own:
        pytest.importorskip(make.__name__)
    return make


@pytest.mark.lenient
@pytest.mark.parametrize("folder", NEW_LAYOUTS, ids=lambda folder: folder.name)
@pytest.mark.parametrize("make", [*map(in_its_suite, collectors.COMPILED + collectors.ON_THE_HOST)])
def test_a_pickled_collector_of_each_suite_goes_on(folder, make):
    path = folder / "collectors" / f"{imported(make).__name__}.pickle"
    run, due = pickle.loads(path.read_bytes())
    collector, state = pickle.loads(pickle.dumps(pickle.loads(run)))  # It can be stored again.
    for found, x in zip(collectors.go_on(collector, state)[1], due, strict=True):
        np.testing.assert_allclose(found, x, atol=1e-5, strict=True)


@pytest.mark.lenient
@pytest.mark.parametrize("make", [*map(in_its_suite, collectors.COMPILED[1:])])
def test_a_jax_collector_pickles_as_its_arguments(make):
    collector = imported(make)()
    stored = pickle.dumps(collector)
    assert not re.search(rb"jaxagents\.envs\.(suites|env)", stored)
    shapes = [jax.eval_shape(x.init, jax.random.key(0)) for x in (collector, pickle.loads(stored))]
    assert jax.tree.leaves(shapes[0]) == jax.tree.leaves(shapes[1])
