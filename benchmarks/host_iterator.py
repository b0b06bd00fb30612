"""A compiled loop over a Python source of small batches, against a Python loop of jitted steps.

Run with `python benchmarks/host_iterator.py`. The memory figures need Linux.
"""

import argparse
import functools
import itertools
import resource
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents.data import dataset_iterator, get_next

ROWS, FEATURES, POOL = 32, 4, 1009
PARTS = 10


def source() -> Iterator[dict[str, np.ndarray]]:
    """Endless new arrays, made so cheaply that the loop's own cost shows."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(POOL, ROWS, FEATURES)).astype(np.float32)
    y = rng.normal(size=(POOL, ROWS)).astype(np.float32)
    return ({"x": x[i].copy(), "y": y[i].copy()} for i in itertools.cycle(range(POOL)))


@jax.jit
def step(weights: jax.Array, batch: dict[str, Any]) -> jax.Array:
    """One step of least squares. Its result depends on the order of the batches."""
    return weights - 0.01 * jax.grad(lambda w: jnp.mean((batch["x"] @ w - batch["y"]) ** 2))(
        weights
    )


@functools.partial(jax.jit, static_argnums=2)
def train(iterator: Any, weights: jax.Array, count: int) -> tuple[Any, jax.Array]:
    def body(carry: Any, _: None) -> tuple[Any, None]:
        iterator, batch = get_next(carry[0])
        return (iterator, step(carry[1], batch)), None

    return jax.lax.scan(body, (iterator, weights), length=count)[0]


def compiled_loop(count: int) -> jax.Array:
    return train(dataset_iterator(source()), jnp.zeros(FEATURES), count)[1]


def python_loop(count: int) -> jax.Array:
    return functools.reduce(step, itertools.islice(source(), count), jnp.zeros(FEATURES))


def seconds(loop: Callable[[int], jax.Array], count: int) -> float:
    start = time.perf_counter()
    loop(count).block_until_ready()
    return time.perf_counter() - start


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def memory_during_one_loop(count: int) -> list[float]:
    """Resident memory at each tenth of one compiled loop, as its source sees it."""
    readings = []

    def watched() -> Iterator[dict[str, np.ndarray]]:
        for i, batch in enumerate(itertools.islice(source(), count), 1):
            if i % (count // PARTS) == 0:
                readings.append(resident_megabytes())
            yield batch

    jax.block_until_ready(train(dataset_iterator(watched()), jnp.zeros(FEATURES), count))
    return readings


def main(count: int = 100_000, repeats: int = 3) -> None:
    """Checks that both loops agree, then prints their times, the ratio and the memory."""
    start = time.perf_counter()
    train.lower(dataset_iterator(source()), jnp.zeros(FEATURES), count).compile()
    compile_seconds = time.perf_counter() - start
    memory = memory_during_one_loop(count)
    np.testing.assert_allclose(compiled_loop(count), python_loop(count), rtol=1e-3, atol=1e-6)
    ours, peer = np.min(
        [[seconds(compiled_loop, count), seconds(python_loop, count)] for _ in range(repeats)], 0
    )
    print(f"{count:,} batches of {ROWS} rows on {jax.default_backend()}, best of {repeats}")
    print(
        f"compiled loop  {ours / count * 1e6:6.1f} us a batch ({compile_seconds:.2f} s to compile)"
    )
    print(f"Python loop    {peer / count * 1e6:6.1f} us a batch")
    print(f"time ratio     {ours / peer:6.2f} (compiled / Python; the aim is at most 2)")
    print(
        f"memory         {memory[0]:.1f} MB a tenth of the way in, {memory[-1]:.1f} MB at the end"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    main(arguments.batches, arguments.repeats)
