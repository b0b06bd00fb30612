"""Timing contenders side by side."""

import time
from collections.abc import Callable
from typing import Any

import jax

Contenders = dict[str, Callable[[], Any]]


def seconds(function: Callable[[], Any]) -> float:
    """The time to finish one call."""
    start = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start


def race(contenders: Contenders, rounds: int = 7, burst: float = 0.15) -> dict[str, float]:
    """Each one's best time. They take turns, so that a busy spell on the machine hits them all."""
    best = dict.fromkeys(contenders, float("inf"))
    for _ in range(rounds):
        for name, function in contenders.items():
            deadline = time.perf_counter() + burst
            while True:
                best[name] = min(best[name], seconds(function))
                if time.perf_counter() > deadline:
                    break
    return best


def report(workload: str, times: dict[str, float], first_call: float) -> None:
    """Prints each time, and how many times as fast as it `jaxagents` ran."""
    ours = times["jaxagents"]
    print(f"{workload}: {ours * 1e3:.3f} ms (first call {first_call:.2f} s)")
    for name, theirs in times.items():
        if name != "jaxagents":
            print(f"    {name:<28}{theirs * 1e3:>11.3f} ms {theirs / ours:>8.2f}x", flush=True)
