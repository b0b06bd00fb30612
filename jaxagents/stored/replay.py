"""The two layouts that a replay had until format 3, and the indices of their samples.

Both kept a byte of flags for each row. The plain one wrote a row to every lane at once, valid or
not, so its `head` and `written` were scalars. The shared one had today's rings, and two more flags.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents._core import runs
from jaxagents._core.arrays import namespace
from jaxagents._core.errors import mistake
from jaxagents._core.rows import mask
from jaxagents.history.fields import FLAGS
from jaxagents.replay import adding
from jaxagents.replay.index import Handles, Heads, as_bits, select
from jaxagents.replay.priorities import Priorities

Stored = dict[str, Any]
_BITS = (*FLAGS, "cut", "resumes")


class Exponent:
    """Format 2's holder of an exponent. Format 1 stored none, so an empty one equals any."""

    value: float | None = None

    def __eq__(self, other: object) -> bool:
        return self.value is None or other == self.value

    def __hash__(self) -> int:
        return hash(self.value)

    def __repr__(self) -> str:
        return repr(self.value)


def priorities(fields: Stored, like: Priorities | None) -> Stored:
    """A pickle has an exponent from format 2 on. A checkpoint names it from format 3 on."""
    if like is None:
        exponent = fields.get("exponent", Exponent())
        if isinstance(exponent, Exponent) and exponent.value is not None:
            exponent = exponent.value
        return fields | {"exponent": exponent}
    due = like._child_names[0]
    for name in [name for name in fields if name.startswith("levels")]:
        saved = name.partition("exponent_")[2].replace("_", ".")
        if name != due and saved not in ("", "None"):
            fix = "Make `like` with the settings of the program that saved it."
            expected, found = f"{like.exponent}, as in `like`", f"{saved} in the checkpoint"
            raise ValueError(mistake("priority_exponent", expected, found, fix))
        fields = {due if key == name else key: x for key, x in fields.items()}
    return fields


def handles(fields: Stored, like: Any = None) -> Stored:
    """Old indices cannot be read without their state, so they name no row from now on."""
    if "slot" not in fields:
        return fields
    slot, xp = fields["slot"], namespace(fields["slot"])
    named = {"lane": xp.full_like(slot, -1), "usable": xp.zeros_like(slot)}
    return named | {"stamp": fields["stamp"], "shift": fields.get("shift")}


class Indices:
    """A pickle makes its named tuples by calling this with their fields."""

    def __new__(cls, slot: Any, stamp: Any, shift: Any = None) -> Any:
        fields = handles({"slot": slot, "stamp": stamp, "shift": shift})
        # Old indices did not record their windows' sizes. These let `set_extras` take any length.
        return Handles(**fields, before=0, length=2**30)


def state(fields: Stored, like: Any = None) -> Stored:
    if "flags" not in fields:
        return fields
    if fields["flags"].ndim > 2:  # Of several buffers, as under `vmap`.
        each = [state(select(fields, i)) for i in range(len(fields["flags"]))]
        return jax.tree.map(lambda *x: namespace(*x).stack(x), *each)
    is_on_device = all(isinstance(x, jax.Array) for x in jax.tree.leaves(fields))
    return jax.tree.map(jnp.asarray, _upgraded(fields)) if is_on_device else _upgraded(fields)


def _upgraded(fields: Stored) -> Stored:
    """One buffer's state. Arrays that are `[rows, lanes]` here run from the oldest row on."""
    shape, data, tree = fields["flags"].shape, fields["data"], fields.get("priorities")
    lanes, rows = shape[0], shape[1] - 1
    head, written = (np.broadcast_to(fields[name], lanes).copy() for name in ("head", "written"))
    time, lane = np.indices((rows, lanes))
    row = (head + time) % rows
    marks, valid = _marks(fields, time, lane, row)

    # Valid rows move up to the head, over the invalid ones. `source` is where each comes from.
    order, held = np.argsort(valid, 0, stable=True), valid.sum(0, np.int32)
    source, kept = np.full(shape, rows), time >= rows - held
    source[lane, row] = np.where(kept, row[order, lane], rows)
    new_marks = np.zeros(shape, np.uint32)
    new_marks[lane, row] = np.where(kept, marks[order, lane], 0)
    every = np.arange(lanes)
    if (kept != valid).any():
        data = select(data, (every[:, None], source))
        tree = tree and _moved(tree, (every[:, None] * (rows + 1) + source).ravel())

    # A lane without steps may still be in mid-episode.
    under_way = as_bits(dict.fromkeys(("valid", "cut"), ~np.asarray(fields["fresh"])))
    mark = np.where(held > 0, new_marks[every, row[-1]], under_way)
    if fields.get("place") is None:
        place, successor = None, select(data.get("next_observation"), (every, row[-1]))
    else:
        place = np.asarray(fields["place_head"])
        successor = select(data["observation"], (every, (place - 1) % rows))
    heads = Heads(head, held, written, mark, mask(held > 0, successor), place)
    arrays = {"data": data, "marks": new_marks, "places": fields.get("place")}
    return arrays | {"heads": heads, "priorities": tree}


def _marks(fields: Stored, time: Any, lane: Any, row: Any) -> tuple[np.ndarray, np.ndarray]:
    """Today's marks for the old bytes of flags, and which rows hold a valid step."""
    bits = np.asarray(fields["flags"])[lane, row]
    flags = {name: bits >> i & 1 > 0 for i, name in enumerate(_BITS)}
    cut, same = flags.pop("cut"), flags.pop("resumes")
    if fields.get("place") is not None:
        flags["valid"] &= time >= len(time) - np.asarray(fields["held"])
    elif "next_observation" in fields["data"]:
        same = _starts_from_successor(fields["data"], flags, lane, row)
    no_step = np.zeros(bits.shape[1], np.uint32)
    marks, _ = adding.marked(no_step, runs.Flags(**flags), same, runs.preceding(cut, False))
    return marks[1:] | as_bits({"cut": cut}), flags["valid"]


def _starts_from_successor(data: Stored, flags: Stored, lane: Any, row: Any) -> np.ndarray:
    """Which rows go on from where a lost life ended. The plain layout did not note that."""
    same = runs.preceding(flags["terminated"], False) & flags["valid"] & ~flags["is_first"]
    seen = select(data["observation"], (lane[same], row[same]))
    successor = select(data["next_observation"], (lane[same], np.roll(row, 1, 0)[same]))
    same[same.copy()] = adding.same_bits(seen, successor, same[same])
    return same


def _moved(tree: Any, source: np.ndarray) -> Any:
    """The sum tree, an object or a checkpoint's dict, with each weight taken from `source`."""
    old: Any = tree.levels if isinstance(tree, Priorities) else tree["levels"]
    names = list(map(str, range(len(old)))) if isinstance(old, dict) else []  # In Flax's bytes.
    old = [old[name] for name in names] or old
    levels, weights = [], np.asarray(old[0])[source]
    for level in old:
        levels.append(np.pad(weights, (0, len(level) - len(weights))))
        weights = levels[-1].reshape(-1, len(old[-1])).sum(1)
    if isinstance(tree, Priorities):
        return dataclasses.replace(tree, levels=tuple(levels))
    return tree | {"levels": dict(zip(names, levels, strict=True)) if names else levels}
