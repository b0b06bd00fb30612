"""`restore` finds the checkpoint, and gives back what was saved or names what does not fit."""

import dataclasses
import pickle
import re
import shutil
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import jaxagents as ja
from tests.stored import cases
from tests.stored.test_formats import FOLDERS, OLD_LAYOUTS, check


def save(path, tree):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, tree)
    return path


def run(seed):
    """Our states, here and there in a user's tree."""
    return {
        "states": [cases.moments(seed), (cases.scaled(seed), None), cases.track(seed)[0]],
        "key": jax.random.key(seed, impl="rbg"),
        "host": np.arange(3) + seed * 2**40,
        "half": jnp.full(2, seed, jnp.bfloat16),
        "numbers": (seed, seed / 3, {}),
    }


def test_every_kind_of_leaf_comes_back_as_itself(tmp_path, monkeypatch):
    save(tmp_path / "run", run(1))
    monkeypatch.chdir(tmp_path)
    found = ja.restore("run", run(2))
    assert jax.tree.map(type, found) == jax.tree.map(type, run(1))
    chex.assert_trees_all_equal(cases.arrays(found), cases.arrays(run(1)), strict=True)


def test_shapes_alone_will_do_and_say_where_the_leaves_go(tmp_path):
    tree = {"x": jnp.arange(8.0), "moments": cases.moments(0), "key": jax.random.key(3)}
    mesh = jax.make_mesh((2,), ("lanes",), devices=jax.devices("cpu")[:2])
    sharding = jax.NamedSharding(mesh, jax.P("lanes"))
    like = jax.eval_shape(lambda: tree) | {"x": jax.ShapeDtypeStruct((8,), "f", sharding=sharding)}
    found = ja.restore(save(tmp_path / "run", tree), like)
    assert found["x"].sharding == sharding
    chex.assert_trees_all_equal(cases.arrays(found), cases.arrays(tree), strict=True)


def test_a_managers_folder_gives_its_latest_finished_step(tmp_path):
    with ocp.CheckpointManager(tmp_path) as manager:
        for step in (9, 10):
            manager.save(step, args=ocp.args.StandardSave({"step": jnp.array(step)}))
    (tmp_path / "11.orbax-checkpoint-tmp" / "default").mkdir(parents=True)
    for folder, step in [("", 10), ("9", 9), ("9/default", 9)]:
        assert ja.restore(tmp_path / folder, {"step": jnp.array(0)}) == {"step": step}


def test_a_folder_without_one_tree_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        ja.restore(tmp_path / "nowhere", {})
    with pytest.raises(ValueError, match="found none in"):
        ja.restore(tmp_path, {})
    item = ocp.args.StandardSave({"x": np.ones(1)})
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(0, args=ocp.args.Composite(actor=item, critic=item))
    with pytest.raises(ValueError, match=r"0/actor, .*0/critic"):
        ja.restore(tmp_path, {"x": np.zeros(1)})
    assert ja.restore(tmp_path / "0/actor", {"x": np.zeros(1)})["x"] == 1


def save_managed(path, step, tree, prefix=None, item=None):
    args = ocp.args.StandardSave(tree)
    options = ocp.CheckpointManagerOptions(step_prefix=prefix)
    with ocp.CheckpointManager(path, options=options) as manager:
        manager.save(step, args=ocp.args.Composite(**{item: args}) if item else args)


def save_items(path, tree):
    with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer:
        checkpointer.save(path, ocp.args.Composite(state=ocp.args.StandardSave(tree)))


@pytest.mark.parametrize(("prefix", "item"), [("ppo", None), ("step", "state")])
def test_a_managers_steps_may_have_a_prefix(prefix, item, tmp_path):
    for step in (9, 10):
        save_managed(tmp_path, step, {"step": step}, prefix, item)
    assert ja.restore(tmp_path, {"step": 0}) == {"step": 10}


SIBLINGS = {
    "trees": lambda root, n, tree: save(root / f"seed_{n}", tree),
    "trees with bare numbers": lambda root, n, tree: save(root / str(n), tree),
    "trees in folders": lambda root, n, tree: save(root / str(n) / "final", tree),
    "items": lambda root, n, tree: save_items(root / f"seed_{n}", tree),
    "managers": lambda root, n, tree: save_managed(root / f"seed_{n}", 5, tree),
    "managers in one folder": lambda root, n, tree: save_managed(root, n, tree, f"agent{n}"),
}


@pytest.mark.parametrize("kind", SIBLINGS)
def test_separate_runs_are_not_taken_for_the_steps_of_one(kind, tmp_path):
    SIBLINGS[kind](tmp_path, 0, {"seed": 0})
    assert ja.restore(tmp_path, {"seed": 7}) == {"seed": 0}
    SIBLINGS[kind](tmp_path, 1, {"seed": 1})
    with pytest.raises(ValueError, match=r"path: expected one tree .*0, .*1\. Pass"):
        ja.restore(tmp_path, {"seed": 7})


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_checkpoint_that_lacks_any_part_of_a_file_is_named_or_whole(tmp_path):
    tree = {"x": jnp.arange(1.0, 5000), "n": np.arange(1, 4)}
    good, copy, refused = save(tmp_path / "good", tree), tmp_path / "step_7", 0
    for file in (path.relative_to(good) for path in good.rglob("*") if path.is_file()):
        for is_missing in (False, True):
            shutil.copytree(good, copy, dirs_exist_ok=True)
            (copy / file).write_bytes((good / file).read_bytes()[:20])
            if is_missing:
                (copy / file).unlink()
            try:
                found = ja.restore(copy, jax.tree.map(np.zeros_like, tree))
            except ValueError as error:
                assert "step_7" in str(error), file
                refused += 1
            else:
                chex.assert_trees_all_equal(found, tree)
    assert refused >= 6


def test_leaves_are_tied_to_devices_just_where_those_of_like_are(tmp_path):
    mesh = jax.make_mesh(
        (2,), ("lanes",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2]
    )

    def make(seed):
        free = {"x": jnp.full(4, seed, float), "keys": jax.random.split(jax.random.key(seed), 4)}
        places = jax.NamedSharding(mesh, jax.P("lanes")), jax.devices("cpu")[1]
        return [free, *(jax.device_put(free, place) for place in places)]

    found = ja.restore(save(tmp_path / "run", make(1)), make(2))
    chex.assert_trees_all_equal(*jax.device_get([cases.arrays(x) for x in (found, make(1))]))
    for x, due in zip(jax.tree.leaves(found), jax.tree.leaves(make(2)), strict=True):
        assert x.committed == due.committed and x.sharding.is_equivalent_to(due.sharding, 1)


def test_shapes_with_explicit_axes_take_the_devices_of_the_mesh_that_is_set(tmp_path):
    def make():
        keys = jax.sharding.reshard(jax.random.split(jax.random.key(1), 4), jax.P("lanes"))
        return {"x": jnp.arange(4.0, out_sharding=jax.P("lanes")), "keys": keys, "n": jnp.ones(3)}

    with jax.set_mesh(jax.make_mesh((2,), ("lanes",), devices=jax.devices("cpu")[2:])):
        tree, like = make(), jax.eval_shape(make)
        found = ja.restore(save(tmp_path / "run", tree), like)
        chex.assert_trees_all_equal(cases.arrays(found), cases.arrays(tree), strict=True)
    assert all(found[k].sharding.is_equivalent_to(tree[k].sharding, 1) for k in tree)
    with pytest.raises(ValueError, match=r"jax\.set_mesh"):
        ja.restore(tmp_path / "run", like)


def test_a_part_is_given_if_asked_for_and_is_still_checked(tmp_path):
    def part(seed):
        return {"states": [cases.moments(seed), None], "key": run(seed)["key"], "half": None}

    path = save(tmp_path / "run", run(1))
    found = ja.restore(path, part(2), partial=True)
    assert jax.tree.structure(found) == jax.tree.structure(part(1))
    chex.assert_trees_all_equal(cases.arrays(found), cases.arrays(part(1)), strict=True)
    with pytest.raises(ValueError, match="partial=True"):
        ja.restore(path, part(2))
    for like in ({"host": np.zeros(4, int)}, {"other": np.zeros(3)}, {"half": {"x": np.zeros(2)}}):
        with pytest.raises(ValueError, match=rf"like\['{next(iter(like))}'\]"):
            ja.restore(path, like, partial=True)


def test_what_a_part_leaves_out_is_not_read(tmp_path):
    noise = np.random.default_rng(0).random(100_000)
    path = save(tmp_path / "run", {"weights": np.ones(2), "replay": noise})
    largest = max(path.rglob("*"), key=lambda file: file.stat().st_size)
    data = largest.read_bytes()
    largest.write_bytes(data[:10_000] + bytes(len(data) - 20_000) + data[-10_000:])
    assert ja.restore(path, {"weights": np.zeros(2)}, partial=True)["weights"].all()
    with pytest.raises(ValueError, match="Orbax can read"):
        ja.restore(path, {"replay": noise}, partial=True)


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_part_of_any_releases_checkpoint_opens(folder):
    like = {"moments": cases.CASES["moments"].make(1)}
    found = ja.restore(folder / "checkpoint", like, partial=True)["moments"]
    chex.assert_trees_all_equal(
        found, pickle.loads((folder / "pickles/moments.pickle").read_bytes())
    )


def test_a_replay_is_never_restored_in_part(tmp_path):
    """Its observations would be read from the wrong places."""
    steps = cases.rollout(0)
    path = save(tmp_path / "run", cases.shared(None).init(steps))
    buffer = dataclasses.replace(cases.shared(None), share_observations=False)
    with pytest.raises(ValueError, match="like"):
        ja.restore(path, buffer.init(steps.replace(next_observation=None)), partial=True)


SAVED = {"x": np.array([1.5, 2]), "steps": cases.rollout(0).replace(extras=cases.ROWS, info=None)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": np.zeros(3)}, "like['x']: expected shape (3,)"),
        ({"x": np.zeros(2, int)}, "like['x']"),
        ({"x": None}, "like['x']: expected None"),
        ({"x": {"y": np.zeros(2)}}, "like['x']: expected a dict"),
        ({"new": np.zeros(2)}, "like['new']: expected an array"),
        ({"steps": SAVED["steps"].replace(extras=None)}, "like['steps'].extras: expected None"),
        ({"steps": SAVED["steps"].replace(info=cases.ROWS)}, "like['steps'].info: expected an"),
        ({"steps": {}}, "like['steps']: expected only its own fields"),
    ],
)
def test_what_does_not_fit_is_refused_by_its_path(change, message, tmp_path):
    with pytest.raises(ValueError, match=re.escape(message)):
        ja.restore(save(tmp_path / "run", SAVED), SAVED | change)


def test_it_is_host_only(tmp_path):
    with pytest.raises(TypeError, match="host only"):
        jax.jit(lambda like: ja.restore(tmp_path, like))(1.0)


@pytest.mark.parametrize("folder", OLD_LAYOUTS, ids=lambda folder: folder.name)
@pytest.mark.parametrize("name", ["moments", "tracker"])
@pytest.mark.usefixtures("on_cpu")
def test_flax_bytes_of_an_earlier_layout_open(folder, name):
    with np.load(folder / "expected.npz") as file:
        saved = {key.split(":.")[1]: file[key] for key in file if key.startswith(f"{name} leaves")}
    for field in [field for field in saved if field.endswith("['position']")]:
        saved[field.partition("[")[0]] = {"position": saved.pop(field)}
    case = cases.CASES[name]
    value = serialization.from_bytes(case.make(1), serialization.to_bytes(saved))
    check(cases.arrays(case.go_on(value)), folder, f"{name} results", tolerance=1e-5)


def test_an_old_pickle_opens_before_jaxagents_is_imported():
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer).count)"
    stored = (FOLDERS[0] / "pickles/moments.pickle").read_bytes()
    assert subprocess.check_output([sys.executable, "-c", script], input=stored) == b"11.0\n"


def test_what_is_public_pickles_as_itself():
    for export in cases.public_callables().values():
        assert pickle.loads(pickle.dumps(export)) is export
