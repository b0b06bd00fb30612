"""docs/formats.md, run on files that hold one set of episodes in each layout."""

import contextlib
import json
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxagents as ja
from tests.test_docs import ROOT, code_of

h5py = pytest.importorskip("h5py")
pd = pytest.importorskip("pandas")
pytest.importorskip("pyarrow")

LENGTHS = np.array([3, 200, 5, 2, 7, 4, 6, 9, 8, 2, 3])
EPISODE = np.repeat(np.arange(len(LENGTHS)), LENGTHS)
TIME = np.concatenate([np.arange(n) for n in LENGTHS])
LAST = np.diff(EPISODE, append=-1) != 0
FELL = LAST & (EPISODE != 1)
SEEN, NEXT = (np.float32(np.stack([EPISODE, TIME + later], 1)) for later in (0, 1))
ACTION, REWARD = 1 + np.arange(len(TIME)), np.float32(EPISODE + 1)
CUTS = np.cumsum(LENGTHS)


def closed(column, closing):
    """With one more row after each episode."""
    return np.insert(column, CUTS, closing, axis=0)


def write_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)


def write_files():
    flat = {"observations": SEEN, "actions": ACTION, "rewards": REWARD}
    d4rl = {"terminals": FELL, "timeouts": LAST & ~FELL, "infos/goal": SEEN}
    write_hdf5("d4rl.hdf5", flat | d4rl | {"next_observations": NEXT})
    doubled = {"terminals": FELL | np.roll(FELL, -1), "episode_terminals": LAST}
    write_hdf5("d3rlpy.h5", flat | {name: np.float32(x) for name, x in doubled.items()})

    with_finals = closed(SEEN, NEXT[LAST])
    ends = closed(0.0 * TIME, 1)
    np.savez("ogbench.npz", observations=with_finals, actions=closed(ACTION, 7), terminals=ends)
    np.savez("expert.npz", obs=SEEN, actions=ACTION, rewards=REWARD, episode_starts=TIME == 0)
    marks = {"indices": CUTS[:-1], "terminal": FELL[LAST]}
    np.savez("imitation.npz", obs=with_finals, acts=ACTION, rews=REWARD, **marks)
    for name, column in {"frames": SEEN, "actions": ACTION, "ends": LAST}.items():
        np.save(name, column)

    Path("drq").mkdir()
    demos = {}
    for number in range(len(LENGTHS)):
        rows = np.flatnonzero(number == EPISODE)
        demo = {"obs/hand": SEEN, "next_obs/hand": NEXT, "actions": ACTION, "dones": TIME > 0}
        demos |= {f"data/demo_{number}/{name}": x[rows] for name, x in demo.items()}
        np.savez(
            f"drq/{number:03}.npz",
            observation=np.concatenate([SEEN[rows[:1]], NEXT[rows]]),
            action=np.insert(ACTION[rows], 0, 0),
            reward=np.insert(REWARD[rows], 0, 0)[:, None],
            discount=np.insert(1.0 - FELL[rows], 0, 1)[:, None],
        )
    write_hdf5("robomimic.hdf5", demos)

    Path("lerobot/data/chunk-000").mkdir(parents=True)
    table = pd.DataFrame({"observation.state": list(SEEN), "action": ACTION, "frame_index": TIME})
    for number, part in table.assign(episode_index=EPISODE % 6).groupby(EPISODE // 6):
        part.to_parquet(f"lerobot/data/chunk-000/file-{number:03}.parquet")

    log = {"eps_id": 2**31 + EPISODE, "obs": SEEN, "actions": ACTION, "rewards": REWARD}
    log |= {"dones": LAST, "new_obs": NEXT}
    batches = [{k: x[at : at + 100].tolist() for k, x in log.items()} for at in (0, 100, 200)]
    Path("rllib.json").write_text("\n".join(map(json.dumps, batches)))

    table = {
        "mdp_id": closed(EPISODE, EPISODE[LAST]).astype(str),
        "state_features": [{"10": b, "2": a} for a, b in with_finals.tolist()],
        "action": closed(ACTION.astype(str).astype(object), None),
        "reward": closed(REWARD, 0),
    }
    pd.DataFrame(table).to_json("reagent.json", orient="records", lines=True)


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    names = {}
    with contextlib.chdir(tmp_path_factory.mktemp("formats")):
        write_files()
        exec(code_of(ROOT / "docs/formats.md"), names)
    return names


@pytest.mark.parametrize(
    ("name", "lacks"),
    [
        ("d4rl", ""),
        ("ogbench", "rewards falls"),
        ("robomimic", "rewards falls"),
        ("lerobot", "rewards falls successors"),
        ("rllib", ""),
        ("d3rlpy", "successors"),
        ("drq", ""),
        ("baselines", "falls successors"),
        ("imitation", ""),
        ("reagent", ""),
    ],
)
def test_each_format_gives_the_episodes(name, lacks, page):
    steps = jax.device_get(page[name])
    terminated = FELL & ("falls" not in lacks)
    due = [SEEN, ACTION, REWARD * ("rewards" not in lacks), terminated, LAST & ~terminated, EPISODE]
    found = [steps.observation, steps.action, steps.reward, steps.terminated, steps.truncated]
    found = jax.tree.leaves([*found, steps.episode_index, steps.next_observation])
    for leaf, column in zip(found, due + [NEXT] * ("successors" not in lacks), strict=True):
        np.testing.assert_array_equal(leaf, column)


def test_a_mapped_log_reaches_the_replay(page):
    held = page["replay"].to_steps().flatten()
    successors = np.asarray(held.next_observation)[np.asarray(held.valid)]
    np.testing.assert_array_equal(successors, np.where(LAST[:, None], SEEN, NEXT))


def test_episodes_are_chosen_whole(page):
    training, validation, best = (
        np.asarray(page[x].valid) for x in ("training", "validation", "best")
    )
    assert (training != validation).all() and len(set(EPISODE[validation])) == 2
    assert not set(EPISODE[training]) & set(EPISODE[validation])
    assert best.tolist() == (EPISODE == 1).tolist()


def test_a_context_holds_the_rows_up_to_the_drawn_one(page):
    (to_go, seen, _), time, attends = jax.device_get(
        [page[x] for x in ("tokens", "time", "attends")]
    )
    episode, due = seen[:, -1:, 0].astype(int), time[:, -1:] + np.arange(-19, 1)
    assert attends.shape == (64, 20) and (attends == (due >= 0)).all() and not attends.all()
    assert (time == due * attends).all() and (seen[..., 1] == time).all()
    assert (to_go == (LENGTHS[episode] - due) * (episode + 1) * attends).all()


def test_each_buffer_gives_its_share_of_windows(page):
    windows = jax.device_get(page["windows"])
    episodes = windows.observation[0, :, 0]
    assert windows.shape == (4, 32) and (episodes[:8] == 1).all()
    assert set(episodes[8:]) <= set(EPISODE[np.asarray(page["validation"].valid)])


def test_a_parquet_cell_may_have_any_number_of_axes(tmp_path):
    def steps_of(cells):
        pd.DataFrame({"pose": cells}).to_parquet(tmp_path / "log.parquet")
        column = pd.read_parquet(tmp_path / "log.parquet").pose
        return ja.Steps.from_flat(column, None, None, lengths=[len(cells)])

    for shape in (4, 2, 3), (4, 2, 1, 3):
        poses = np.arange(24, dtype=np.float32).reshape(shape)
        np.testing.assert_array_equal(steps_of(poses.tolist()).observation, poses, strict=True)
    for second, message in [
        ([[5, 6], None], "observation at row 1: expected a value, found None"),
        ([[5, 6], [7]], "cells of one shape"),
        ([[5, 6]], "cells of one shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            steps_of([[[1, 2], [3, 4]], second])
