"""The SAC example's steps and updates in one `scan`, beside an eager `collect` for each."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax

from benchmarks.timing import race, report, seconds
from examples import sac


def in_one_scan() -> Callable[[], Any]:
    collector, agent, buffer, state, run = sac.start("Hopper-v5", 0)

    def call() -> Any:
        nonlocal state, run
        (state, run), episodes = sac.train(collector, agent, buffer, (state, run), sac.ROUND)
        return episodes

    return call


def step_by_step() -> Callable[[], Any]:
    collector, agent, buffer, state, run = sac.start("Hopper-v5", 0)
    learn = jax.jit(partial(sac.learn, agent, buffer), donate_argnums=0)

    def call() -> Any:
        nonlocal state, run
        for _ in range(sac.ROUND):
            state, _, steps = collector.collect(state, agent.policy, run[0][0]["actor"], 1)
            run, episodes = learn(run, steps)
        return episodes

    return call


def main() -> None:
    contenders = {"jaxagents": in_one_scan(), "an eager loop": step_by_step()}
    first_call = seconds(contenders["jaxagents"])
    report("sac", race(contenders, rounds=4), first_call)
