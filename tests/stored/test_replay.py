"""A replay of an earlier format opens with every step and priority, and goes on."""

import functools
import pickle

import chex
import jax
import numpy as np
import pytest
from flax import serialization

import jaxagents as ja
from tests.stored import cases, write_replays
from tests.stored.test_formats import OLD_LAYOUTS, REPLAY, fresh, names_in, opened
from tests.stored.write_replays import FOLDER, buffer_of, contents, filled, played

pytestmark = pytest.mark.usefixtures("on_cpu")
each_form = pytest.mark.parametrize("form", ["pickle", "orbax"])
BUFFERS = {
    "uniform_replay": cases.UNIFORM,
    "prioritised_replay": cases.PRIORITISED,
    "shared_replay": cases.shared(None),
    "prioritised_shared_replay": cases.shared(0.5),
}


@functools.cache
def like():
    states = {name: buffer_of(name).init(played(0, 1)) for name in write_replays.CASES}
    mapped = jax.tree.map(lambda x: jax.numpy.stack([x, x]), states["plain_wrapped"])
    return states | {"mapped": mapped, "host": jax.device_get(states["plain_wrapped"])}


@functools.cache
def migrated(form):
    if form == "orbax":
        return ja.restore(FOLDER / "checkpoint", like())
    return pickle.loads((FOLDER / "states.pickle").read_bytes())


def assert_holds_what_it_held(name, state):
    found = contents(buffer_of(name), state)
    with np.load(FOLDER / "contents.npz") as due:
        np.testing.assert_array_equal(found["rows"], due[f"{name} rows"])
        np.testing.assert_allclose(found["chances"], due[f"{name} chances"], rtol=1e-6)


@each_form
@pytest.mark.parametrize("name", write_replays.CASES)
def test_it_holds_what_it_held_and_goes_on_as_a_new_one(name, form):
    state, buffer = migrated(form)[name], buffer_of(name)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, like()[name])
    assert all(isinstance(x, jax.Array) for x in jax.tree.leaves(state))
    assert_holds_what_it_held(name, state)

    def going_on(state):
        """Each step's stacked transition after three more rows, by the step's number."""
        length = write_replays.CASES[name][2]
        state = buffer.add(state, played(length, length + 3))
        b = buffer.sample_transitions(state, jax.random.key(0), 2000, discount=0.5, n=3, stack=2)
        b = jax.device_get(b)
        rows = np.column_stack([b.observation["x"], b.reward, b.discount, b.next_observation["x"]])
        return dict(zip(b.action[b.valid].tolist(), rows[b.valid].tolist(), strict=True))

    found, due = going_on(state), going_on(filled(name))
    assert found and found.items() <= due.items()
    # The plain layout had spent room on invalid rows, but on none of lane 0.
    assert {x for x in due if x % 3 == 1 or name != "plain_wrapped"} <= set(found)


@pytest.mark.parametrize("name", [name for name in write_replays.CASES if "empty" not in name])
def test_each_lane_knows_what_came_after_its_last_step(name):
    """Lane 2 stopped in mid-episode, at a gap. Its next step starts from its last successor."""
    buffer, length = buffer_of(name), write_replays.CASES[name][2]
    later = played(length, length + 1)
    seen = later.observation["x"].at[0, 2].set(played(4, 5).next_observation["x"][0, 2])
    successor, valid = {"x": seen + 1.0}, np.ones((1, 3), bool)
    later = later.replace(
        observation={"x": seen}, reward=seen, next_observation=successor, valid=valid, is_first=None
    )
    found, due = (
        {tuple(row) for row in contents(buffer, buffer.add(state, later))["rows"].tolist()}
        for state in (migrated("pickle")[name], filled(name))
    )
    assert found <= due and any(row[0] == 3 * length + 3 for row in found)


@each_form
def test_a_batch_of_states_and_a_host_replays_open(form):
    states = migrated(form)
    for i, name in enumerate(["plain_part_filled", "plain_wrapped"]):
        assert_holds_what_it_held(name, jax.tree.map(lambda x, i=i: x[i], states["mapped"]))
    assert all(type(x) is np.ndarray for x in jax.tree.leaves(states["host"]))
    replay = ja.HostReplay(buffer_of("plain_wrapped"), played(0, 1))
    replay.state = states["host"]
    assert_holds_what_it_held("plain_wrapped", replay.state)


def test_flax_bytes_open():
    saved = (FOLDER / "plain_wrapped.msgpack").read_bytes()
    assert_holds_what_it_held("plain_wrapped", serialization.from_bytes(like()["host"], saved))


def test_flax_bytes_of_several_buffers_open_where_only_some_hold_invalid_rows():
    holed = serialization.msgpack_restore((FOLDER / "plain_wrapped.msgpack").read_bytes())
    empty = jax.tree.map(np.zeros_like, holed)
    both = jax.tree.map(lambda *x: np.stack(x), holed, empty)
    opened = serialization.from_state_dict(like()["mapped"], both)
    assert_holds_what_it_held("plain_wrapped", jax.tree.map(lambda x: x[0], opened))


def test_an_old_checkpoint_of_the_other_layout_is_refused():
    swapped = like() | {"plain_wrapped": like()["shared_wrapped"]}
    with pytest.raises(ValueError, match="plain_wrapped"):
        ja.restore(FOLDER / "checkpoint", swapped)


def leaves_of(folder, name):
    with np.load(folder / "expected.npz") as file:
        return {key.split(":")[1]: file[key] for key in file if key.startswith(f"{name} leaves:")}


def old_steps(old):
    """The reward and the weight of each valid step in an old state's leaves, lane after lane."""
    lanes, rows = len(old[".flags"]), old[".flags"].shape[1] - 1
    for lane in range(lanes):
        head = np.broadcast_to(old[".head"], lanes)[lane]
        for age in reversed(range(old[".held"][lane] if ".held" in old else rows)):
            if old[".flags"][lane, row := (head - 1 - age) % rows] & 4:
                weights = old.get(".priorities.levels[0]", np.ones(lanes * (rows + 1)))
                yield old[".data['reward']"][lane, row], weights[lane * (rows + 1) + row]


@pytest.mark.parametrize(
    ("folder", "name", "form"),
    [
        pytest.param(folder, name, form, id=f"{folder.name}-{name}-{form}")
        for folder in OLD_LAYOUTS
        for name in filter(REPLAY.search, names_in(folder))
        for form in (["pickle", "orbax"] if cases.CASES[name].checkpoint else ["pickle"])
    ],
)
def test_each_releases_states_samples_and_buffers_open(folder, name, form):
    value, old = opened(folder, name, form), leaves_of(folder, name)
    assert type(value) is type(fresh(name))
    if isinstance(value, ja.ReplayBuffer):
        assert value == fresh(name)
    elif isinstance(value, ja.data.ReplayState):
        chex.assert_trees_all_equal_shapes_and_dtypes(*map(jax.tree.leaves, (value, fresh(name))))
        (rewards, weights), buffer = np.transpose(list(old_steps(old))), BUFFERS[name]
        held = jax.device_get(buffer.to_steps(value))
        np.testing.assert_array_equal(held.reward.T[held.valid.T], rewards)
        drawn = buffer.sample(value, jax.random.key(0), num_windows=2000, length=1)
        chances = dict(
            zip(drawn.steps.reward[0].tolist(), drawn.probabilities.tolist(), strict=True)
        )
        np.testing.assert_allclose([chances[x] for x in rewards], weights / weights.sum(), 1e-5)
        assert buffer.size(buffer.add(value, cases.rollout(3))) >= len(rewards)
    else:
        for path, x in cases.leaves(value._replace(indices=None)).items():
            np.testing.assert_array_equal(x, old.pop(path), strict=True)
        assert all(path.startswith(".indices") for path in old)
        # Its indices name no row any more, so writes through them are skipped.
        buffer, state = cases.PRIORITISED, fresh("prioritised_replay")
        after = buffer.set_priorities(state, value.indices, np.full(12, 7.0))
        after = buffer.set_extras(after, value.indices, {"value": np.ones((1, 12))}, before=0)
        chex.assert_trees_all_equal(after, state)
