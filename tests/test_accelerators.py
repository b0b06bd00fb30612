"""What an accelerator is given, and the counting behind `benchmarks/run launches`."""

import inspect
import re
from pathlib import Path

import jax
import pytest

import jaxagents as ja
from benchmarks import h100
from benchmarks.h100 import Cost
from tests.oracles import random_steps


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_parallel_method_is_chosen_and_needs_no_callback(platform):
    traced = jax.jit(ja.pack_history).trace(random_steps(0, (128, 64)), 0.99)
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert "stablehlo.sort" in text
    assert not re.search("callback|stablehlo.while", text)
    assert "stablehlo.sort" not in traced.lower(lowering_platforms=("cpu",)).as_text()


def test_what_a_ppo_update_calls_has_no_loop():
    def update(key, steps):
        flags = {"terminated": steps.terminated, "truncated": steps.interrupted}
        return (
            ja.discounted_returns(steps.reward, discount=0.9, **flags, active=steps.valid),
            ja.EpisodeTracker.init(5, (2,)).update(steps),
            ja.ReturnScaler.init(5, (2,)).update(steps, 0.9),
            ja.attention_mask(steps.is_first, valid=steps.valid),
            ja.minibatches(key, steps, 5, axis=1),
        )

    traced = jax.jit(update).trace(jax.random.key(0), random_steps(0, (12, 5), reward_shape=(2,)))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert not re.search("callback|stablehlo.while", text)


def test_every_traceable_function_has_a_launch_budget():
    source = (Path(h100.__file__).parent / "launch_workloads.py").read_text()
    names = {name for name in ja.__all__ if inspect.isroutine(getattr(ja, name))}
    names |= {name for name in vars(ja.ReplayBuffer) if not name.startswith("_")}
    names -= {"function_in_tf1", "restore", *ja.ReplayBuffer.__dataclass_fields__}
    assert {name for name in names if not re.search(rf"\.{name}\b", source)} == set()


@pytest.mark.usefixtures("on_cpu")
def test_the_count_follows_loops_and_branches():
    def count(function):
        return h100.count(jax.jit(function).lower(jax.numpy.ones((64, 64))).compile().as_text())

    def loop(trips):
        return lambda x: jax.lax.fori_loop(0, trips, lambda _, x: x @ x, x)

    (ten, waits), (twenty, _), (thirty, _) = (count(loop(n)) for n in (10, 20, 30))
    assert thirty - twenty == twenty - ten >= 10 and waits == 0
    launches, waits = count(lambda x: jax.lax.cond(x[0, 0] > 0, loop(20), loop(10), x))
    assert twenty < launches < thirty and waits == 1
    assert count(lambda x: jax.lax.while_loop(lambda x: x[0, 0] > 0, loop(10), x))[1] == 1
    assert count(lambda x: jax.pure_callback(abs, x, x))[1] == 1


@pytest.mark.parametrize(
    ("real", "large", "breach"),
    [
        (Cost(10, 0, 0, 0), Cost(30, 0, 49, 0), None),
        (Cost(11, 0, 0, 0), Cost(11, 0, 0, 0), "11 launches, over its budget of 10"),
        (Cost(10, 1, 0, 0), Cost(10, 1, 0, 0), "the host waits 1 times"),
        (Cost(10, 0, 0, 0), Cost(100, 0, 0, 0), "100 launches at ten times the steps"),
        (Cost(10, 0, 0, 0), Cost(10, 0, 0, 100), "to copy its buffer"),
    ],
)
def test_each_kind_of_breach_is_found(real, large, breach):
    found = list(h100.breaches(real, large, launches=10, waits=0, sequential=False, held=100))
    assert [breach in each for each in found] == ([True] if breach else [])
