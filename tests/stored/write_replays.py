"""Writes replays in format 2's two layouts, with what that release found in them.

Commit cb912de wrote `replays/`. From the `tests` folder:

    PYTHONPATH=<its checkout> python -m stored.write_replays
"""

import itertools
import pickle
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
from flax import serialization

import jaxagents as ja

FOLDER = Path(__file__).resolve().with_name("replays")
# By name: whether observations are shared, the priority exponent, and how many rows are added.
CASES = {
    f"{'shared' if shared else 'plain'}_{name}": (shared, exponent, length)
    for shared, (name, exponent, length) in itertools.product(
        [False, True], [("empty", None, 0), ("part_filled", 0.5, 6), ("wrapped", 0.5, 29)]
    )
}


def buffer_of(name):
    shared, exponent, _ = CASES[name]
    return ja.ReplayBuffer(36, 3, priority_exponent=exponent, share_observations=shared)


def played(start, stop):
    """Lane 0 loses lives, lane 1 has holes, and lane 2 has nothing valid after its fifth row."""
    time, lane = np.indices((stop, 3), np.int32)[:, start:]
    seen, number = np.float32(100 * lane + time + 1), 3 * time + lane + 1
    valid = np.choose(lane, [True, time % 5 != 3, (time < 5) | (time > 28)])
    flags = {"valid": valid, "is_first": (time == 0) | (lane == 1) & (time % 7 == 0)}
    terminated = np.choose(lane, [time % 4 == 2, time % 7 == 6, False])
    seen = np.where(valid, seen, np.nan)
    return ja.Steps(
        {"x": seen}, number, seen, terminated, next_observation={"x": seen + 1}, **flags
    )


def filled(name):
    buffer, steps = buffer_of(name), played(0, CASES[name][2])
    priorities = steps.action % 5 if buffer.priority_exponent else None
    return buffer.add(buffer.init(steps), steps, priorities=priorities)


def contents(buffer, state):
    """Each valid step, lane after lane; and each step's chance of being drawn, by its number."""
    held = jax.device_get(buffer.to_steps(state).flatten())
    columns = [held.action, held.observation["x"], held.next_observation["x"], held.reward]
    rows = np.column_stack([*columns, held.terminated, held.truncated, held.is_first])[held.valid]
    drawn = jax.device_get(buffer.sample(state, jax.random.key(0), num_windows=2000, length=1))
    chances = np.zeros(100, np.float32)
    chances[drawn.steps.action[0]] = drawn.probabilities
    return {"rows": rows, "chances": chances}


if __name__ == "__main__":
    FOLDER.mkdir()
    states = {name: filled(name) for name in CASES}
    found = {name: contents(buffer_of(name), state) for name, state in states.items()}
    pair = states["plain_part_filled"], states["plain_wrapped"]
    states["mapped"] = jax.tree.map(lambda *x: jax.numpy.stack(x), *pair)
    states["host"] = jax.device_get(states["plain_wrapped"])
    (FOLDER / "states.pickle").write_bytes(pickle.dumps(states))
    np.savez(
        FOLDER / "contents.npz", **{f"{k} {part}": x[part] for k, x in found.items() for part in x}
    )
    (FOLDER / "plain_wrapped.msgpack").write_bytes(serialization.to_bytes(states["plain_wrapped"]))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(FOLDER / "checkpoint", states)
    (FOLDER / "checkpoint/commit_success.txt").write_text("")  # It held an absolute path.
