"""Writes one release's fixtures, which test_formats.py opens with today's code.

To add a later release's, give each new kind of state a case in cases.py, check the release out
elsewhere, and run this from the `tests` folder, with the `test` extra and the oldest JAX supported:

    PYTHONPATH=<the release's checkout> python -m stored.write v4

Commit the new folder; the tests find it, open each file and check that its run goes on. Never
rewrite an old one: it stands for users' files. Pickled collectors are written by collectors.py.

If a test of an old folder fails, mend jaxagents/stored: layouts.py upgrades a class whose fields
changed, and pickles.py lists each class or public function that moved.

v1 was written by commit 2f28998, and each later folder by the commit that added it, on Python 3.11
and JAX 0.10.2.
"""

import os
import pickle
import sys
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp

import jaxagents as ja

from . import cases


def write(folder):
    (folder / "pickles").mkdir(parents=True)
    checkpoints, expected = {}, {}
    for name, case in cases.CASES.items():
        value = case.make(0)
        (folder / "pickles" / f"{name}.pickle").write_bytes(pickle.dumps(value))
        if case.checkpoint:
            checkpoints.setdefault(case.checkpoint, {})[name] = value
        expected[f"{name} leaves"] = cases.leaves(value)
        expected[f"{name} results"] = cases.arrays(case.go_on(value))
    with ocp.StandardCheckpointer() as checkpointer:
        for name, states in checkpoints.items():
            checkpointer.save(folder / name, states)
    for marker in folder.glob("*/commit_success.txt"):
        marker.write_text("")  # Orbax notes the absolute path there, and never reads it.

    (folder / "callables.pickle").write_bytes(pickle.dumps(cases.public_callables()))
    ja.specs.tensor_spec.to_pbtxt_file(folder / "specs.pbtxt", cases.FILE_SPECS)
    os.environ["MINARI_DATASETS_PATH"] = str(folder)
    cases.write_minari("minari-v0")
    expected["minari results"] = cases.arrays(cases.use_minari("minari-v0"))
    for data_format in ("hdf5", "arrow"):
        cases.write_appended(name := f"appended-{data_format}-v0", data_format)
        expected[f"{name} results"] = cases.arrays(cases.use_appended(name))
    for lock in folder.glob(".*.lock"):
        lock.unlink()
    cases.write_snapshot(folder / "replay.snapshot")
    expected["snapshot results"] = cases.arrays(cases.use_snapshot(folder / "replay.snapshot"))

    flat = {f"{group}:{path}": x for group in expected for path, x in expected[group].items()}
    np.savez_compressed(folder / "expected.npz", **flat)


if __name__ == "__main__":
    print("Writing with", ja.__file__)
    write(Path(__file__).resolve().parent / sys.argv[1])
