"""The extra memory of filling a `HostReplay` of 4 GB on disk, saving it and restoring it."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

import jaxagents as ja
from benchmarks.timing import skip

STEPS, LOG, FRAME = 568_000, 142_000, (84, 84)  # 4 GB of frames, and 1 GB.
STATUS = Path("/proc/self/status")


def extra_megabytes(call: Callable[[], object]) -> float:
    """How far the resident memory rises, with the pages of mapped files."""

    def read(name: str) -> float:
        return int(STATUS.read_text().split(f"{name}:")[1].split()[0]) * 1024 / 1e6

    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    before = read("VmRSS")
    call()
    return read("VmHWM") - before


def mapped_log(path: Path) -> ja.Steps:
    """One episode, whose frames count its steps and stay in their file."""
    with path.open("wb") as file:
        file.writelines(np.full(FRAME, t % 251, np.uint8).tobytes() for t in range(LOG + 1))
    frames = np.memmap(path, np.uint8, "r", shape=(LOG + 1, *FRAME))
    seen, ends = np.zeros(LOG), np.arange(LOG) == LOG - 1
    steps = jax.device_get(ja.Steps(seen, None, np.ones(LOG), ends, next_observation=seen))
    leaves, structure = jax.tree.flatten(steps)
    return structure.unflatten([frames[:-1], *leaves[1:4], frames[1:], leaves[5]])


def main() -> None:
    if not STATUS.exists():
        return skip("replay_memory", "Linux's /proc")
    buffer = ja.ReplayBuffer(STEPS, 1, priority_exponent=0.6, share_observations=True)
    with tempfile.TemporaryDirectory() as folder:
        log, path = mapped_log(Path(folder, "log")), Path(folder, "snapshot")
        saved, restored = (ja.HostReplay(buffer, log, directory=folder) for _ in range(2))
        calls = {
            "loading a mapped log of 1 GB": lambda: saved.load(log),
            "adding it three times more": lambda: [saved.add(log) for _ in range(3)],
            "saving": lambda: saved.save(path),
            "restoring": lambda: restored.restore(path),
        }
        for name, call in calls.items():
            print(f"replay of 4 GB on disk, {name}: {extra_megabytes(call):.0f} MB more memory")
        key = jax.random.key(0)
        batches = (x.sample_transitions(key, 256, discount=0.99) for x in (saved, restored))
        assert jax.tree.all(jax.tree.map(np.array_equal, *batches))
        assert restored.size() > 0.99 * STEPS
