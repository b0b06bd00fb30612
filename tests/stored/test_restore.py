"""`restore` finds the checkpoint, and gives back what was saved or names what does not fit."""

import pickle
import re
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
