"""`pack_history` beside tuned NumPy and PyTorch, and how it scales."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxagents as ja
from benchmarks.timing import race, report, seconds
from benchmarks.torch_device import DEVICE, can_run_torch, finished, to_numpy, to_torch

DISCOUNT = 0.99
# Rows, lanes, observation floats, and the chance that a step ends its episode.
WORKLOADS = {
    "pack-small": (128, 64, 4, 0.05),
    "pack-large": (256, 1024, 16, 0.02),
    "pack-stream": (2**20, 1, 4, 0.01),
}


def rollout(length: int, lanes: int, width: int, end: float, seed: int = 0) -> list[np.ndarray]:
    rng, shape = np.random.default_rng(seed), (length, lanes)
    observation = rng.standard_normal((*shape, width), np.float32)
    action, reward = rng.integers(4, size=shape, dtype=np.int32), rng.random(shape, np.float32)
    return [observation, action, reward, rng.random(shape) < end]


def numpy_index(done: np.ndarray) -> tuple[np.ndarray, list[int]]:
    length, lanes = done.shape
    last = done.T.copy()
    last[:, -1] = True
    ends = np.flatnonzero(last) + 1
    lengths = np.diff(ends, prepend=0)
    # NumPy's stable sort of 16-bit keys is a radix sort.
    order = np.argsort(-lengths.astype(np.int16 if lengths.max() < 2**15 else int), kind="stable")
    lane, time = np.divmod((ends - lengths)[order], length)
    starts = time * lanes + lane
    sizes = np.bincount(lengths)[:0:-1].cumsum()[::-1].tolist()
    index, row = np.empty(done.size, np.intp), 0
    for step, size in enumerate(sizes):
        np.add(starts[:size], step * lanes, out=index[row : row + size])
        row += size
    return index, sizes


def add_futures(returns: Any, sizes: list[int]) -> Any:
    """Turns packed rewards into returns in place, for NumPy and PyTorch alike."""
    row = len(returns)
    for size, before in zip(sizes[:0:-1], sizes[-2::-1], strict=True):
        row -= size
        earlier = returns[row - before : row - before + size]
        earlier += DISCOUNT * returns[row : row + size]
    return returns


def numpy_pack(*arrays: np.ndarray) -> list[Any]:
    index, sizes = numpy_index(arrays[-1])
    packed = [x.reshape(len(index), *x.shape[2:]).take(index, 0, mode="clip") for x in arrays[:-1]]
    return [*packed, add_futures(packed[-1].copy(), sizes), sizes]


def torch_pack(*arrays: Any) -> list[Any]:
    import torch

    last = arrays[-1].T.clone(memory_format=torch.contiguous_format)
    last[:, -1] = True
    lengths = torch.diff(last.view(-1).nonzero()[:, 0], prepend=torch.tensor([-1], device=DEVICE))
    rows = torch.arange(last.numel(), dtype=torch.int32, device=DEVICE)
    rows = rows.view(arrays[-1].shape).T.reshape(-1)
    episodes = sorted(rows.split(lengths.tolist()), key=lambda x: x.shape[0], reverse=True)
    index, sizes, _, _ = torch.nn.utils.rnn.pack_sequence(episodes)
    packed = [x.flatten(0, 1).index_select(0, index) for x in arrays[:-1]]
    return [*packed, add_futures(packed[-1].clone(), sizes.tolist()), sizes]


@jax.jit
def gathers(index: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
    return [jax.lax.collapse(x, 0, 2).at[index].get(mode="promise_in_bounds") for x in arrays]


def floor(steps: ja.Steps) -> Callable[[], Any]:
    index = jnp.asarray(numpy_index(np.asarray(steps.terminated))[0], jnp.uint32)
    columns = (steps.observation, steps.action, steps.reward, steps.reward + 1)
    return lambda: gathers(index, *columns)


def compare(name: str) -> None:
    arrays = rollout(*WORKLOADS[name])
    steps, peers = ja.Steps(*arrays), {"tuned NumPy": lambda: numpy_pack(*arrays)}
    if can_run_torch("PyTorch in pack"):
        tensors = [to_torch(x) for x in arrays]
        peers["PyTorch"] = lambda: finished(torch_pack(*tensors))
    contenders = {
        "jaxagents": lambda: ja.pack_history(steps, DISCOUNT),
        **peers,
        "floor: the gathers alone": floor(steps),
    }
    first_call = seconds(contenders["jaxagents"])
    h = contenders["jaxagents"]()
    ours = [h.observation_features, h.actions, h.rewards, h.returns, h.batch_sizes]
    for peer in peers.values():
        for mine, theirs in zip(ours, peer(), strict=True):
            np.testing.assert_allclose(mine, to_numpy(theirs), rtol=1e-4)
    report(name, race(contenders), first_call)


def growth(label: str, small: ja.Steps, large: ja.Steps, mapped: bool = False) -> None:
    one = jax.jit(lambda steps: ja.pack_history(steps, DISCOUNT))
    programs = [
        one.lower(small).compile(),
        jax.jit(jax.vmap(one) if mapped else one).lower(large).compile(),
    ]
    times = race({"small": lambda: programs[0](small), "large": lambda: programs[1](large)}, 5)
    usage: list[Any] = [program.memory_analysis() for program in programs]
    before, after = (m.temp_size_in_bytes + m.output_size_in_bytes for m in usage)
    print(f"{label}: {times['large'] / times['small']:.1f}x time, {after / before:.1f}x memory")


def skewed(size: int) -> ja.Steps:
    """One lane whose first half is a single episode."""
    arrays = rollout(size, 1, 16, 0.02)
    arrays[-1][: size // 2] = False
    return ja.Steps(*arrays)


def main() -> None:
    for name in WORKLOADS:
        compare(name)
    for name, workload in WORKLOADS.items():
        seeds = [ja.Steps(*rollout(*workload, seed)) for seed in range(8)]
        stacked = jax.tree.map(lambda *x: jnp.stack(x), *seeds)
        growth(f"{name}, 8 vmapped seeds", seeds[0], stacked, mapped=True)
    length, lanes, width, end = WORKLOADS["pack-large"]
    base = ja.Steps(*rollout(length, lanes, width, end))
    growth("pack-large, 10x the rows", base, ja.Steps(*rollout(10 * length, lanes, width, end)))
    growth("pack-large, 10x the lanes", base, ja.Steps(*rollout(length, 10 * lanes, width, end)))
    times = race({n: floor(ja.Steps(*rollout(n * length, lanes, width, end))) for n in (1, 10)}, 5)
    print(f"    the gathers alone, 10x the rows: {times[10] / times[1]:.1f}x time")
    size = length * lanes
    growth("pack-large, 10x the steps with one long episode", base, skewed(10 * size))
    growth("one long episode among short ones, 10x the steps", skewed(size), skewed(10 * size))
