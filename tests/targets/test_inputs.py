"""What every target accepts: rows that are not `active`, shared flags, and what is refused."""

import inspect

import chex
import jax
import numpy as np
import pytest

import jaxagents as ja
from tests.oracles import find_runs
from tests.targets.test_targets import (
    KNOWN,
    NUMBERS,
    assert_close,
    by_definition,
    call,
    every_target,
    methods,
    random_inputs,
)

takes_active = pytest.mark.parametrize(
    "target", [ja.discounted_returns, ja.lambda_returns, ja.gae], ids=lambda f: f.__name__
)
FLAGS = ("terminated", "truncated", "valid")
SHAPE = (21, 3, 2)


def turns_of(inputs):
    """Each run as a list of turns: an active row, and the inactive rows that follow it."""
    for run in find_runs(*(inputs[name] for name in FLAGS)):
        turns = []
        for row in run:
            if inputs["active"][row]:
                turns.append([])
            if turns:
                turns[-1].append(row)
        yield turns


def on_shortened_runs(target, inputs):
    """The ordinary target, in float64, on each run's sequence of turns."""
    x = {k: np.broadcast_to(inputs[k], inputs["rewards"].shape) for k in ("discount", "lambda_")}
    x, out = inputs | x, np.zeros((2, *inputs["rewards"].shape))
    for turns in turns_of(inputs):
        later = None
        for turn in reversed(turns):
            first, last = turn[0], turn[-1]
            reward, value = sum(x["rewards"][row] for row in turn), x["values"][first]
            future = 0 if x["terminated"][last] else x["next_values"][last]
            discount, lambda_ = x["discount"][last], x["lambda_"][last]
            if target is ja.gae:
                now = reward + discount * (future + lambda_ * (later or 0)) - value
            elif later is None:
                now = reward + discount * future
            elif target is ja.lambda_returns:
                now = reward + discount * ((1 - lambda_) * future + lambda_ * later)
            else:
                now = reward + discount * later
            out[0][first], out[1][first], later = now, now + value, now
    return tuple(out) if target is ja.gae else out[0]


def with_turns(seed, share=0.5, per_step=True):
    """NaN stands wherever a turn must not read, and discounts have either sign."""
    inputs, rng = random_inputs(seed, SHAPE, 0.05, 0.05, per_step), np.random.default_rng(seed + 9)
    inputs["active"] = rng.random(SHAPE) < share
    inputs["discount"] *= rng.choice([-1, 1], SHAPE) if per_step else -1
    turns = [turn for run in turns_of(inputs) for turn in run]
    read = {"rewards": slice(None), "values": slice(1), "next_values": slice(-1, None)}
    read |= dict.fromkeys(("discount", "lambda_") * per_step, read["next_values"])
    for name, part in read.items():
        kept = np.zeros(SHAPE, bool)
        for row in (row for turn in turns for row in turn[part]):
            kept[row] = True
        inputs[name][~kept] = np.nan
    return inputs


@takes_active
@methods
@pytest.mark.optimized
def test_active_gives_the_target_of_the_shortened_sequence(target, method, x64):
    for seed, share in enumerate([0.5, 0.15, 1, 0]):
        inputs = with_turns(seed, share, per_step=x64)
        found = call(target, inputs, method=method)
        assert_close(found, on_shortened_runs(target, inputs), 1e-12 if x64 else 3e-5)


@methods
def test_gradients_through_turns_equal_finite_differences(method):
    inputs, rng = with_turns(0, 0.3), np.random.default_rng(0)
    numbers = {k: inputs[k] for k in ("rewards", "values", "next_values", "discount", "lambda_")}
    direction, weights = {k: rng.normal(size=SHAPE) for k in numbers}, rng.normal(size=SHAPE)

    def loss(numbers):
        return (
            sum(call(ja.gae, inputs | numbers, method=method, stop_gradient=False)) * weights
        ).sum()

    def slow(h):
        moved = {k: numbers[k] + h * direction[k] for k in numbers}
        return (sum(on_shortened_runs(ja.gae, inputs | moved)) * weights).sum()

    value, grads = jax.jit(jax.value_and_grad(loss))(numbers)
    chex.assert_tree_all_finite(grads)
    assert value == pytest.approx(slow(0), rel=1e-4)
    along = sum((grads[k] * direction[k]).sum() for k in numbers)
    assert along == pytest.approx((slow(1e-7) - slow(-1e-7)) / 2e-7, rel=1e-3)


def test_a_reward_reaches_the_tokens_before_a_tool_call():
    options = dict(discount=0.5, terminated=[0, 0, 0, 0, 0, 1], truncated=None)
    returns = ja.discounted_returns([9, 0, 1, 2, 0, 8], active=[0, 1, 0, 0, 1, 1], **options)
    assert returns.tolist() == [0, 5, 0, 0, 4, 8]


def test_active_may_be_traced_numbers_but_not_weights():
    def advantages(active):
        return call(ja.gae, KNOWN, lambda_=0.5, active=active)[0]

    assert jax.jit(advantages)(np.array([1.0, 0, 0, 1])).tolist() == [5, 0, 0, -2]
    assert np.isnan(jax.jit(advantages)(np.array([1, 0.5, 1, 1]))).tolist() == [1, 1, 0, 0]
    with pytest.raises(ValueError, match=r"active.*0\.5"):
        advantages([1, 0.5, 1, 1])


@every_target
def test_flags_may_lead_and_discounts_be_negative(target):
    inputs = random_inputs(0, SHAPE, hole=0)
    inputs["discount"] *= np.random.default_rng(1).choice([-1, 1], SHAPE)
    shared = {name: random_inputs(1, SHAPE[:2])[name] for name in ("truncated", "valid")}
    for name in ("rewards", "values", "discount"):
        inputs[name][~shared["valid"]] = 7
    repeated = {name: np.stack([x, x], -1) for name, x in shared.items()}
    assert_close(call(target, inputs | shared), by_definition(target, inputs | repeated))


def test_every_flag_may_lead_even_as_traced_numbers():
    inputs = random_inputs(0, SHAPE, end=0, hole=0) | {"active": np.ones(SHAPE, bool)}
    shared = {name: with_turns(1)[name][..., 0] for name in (*FLAGS, "active")}
    repeated = {name: np.stack([x, x], -1) for name, x in shared.items()}
    numbers = {name: x.astype(np.float32) for name, x in shared.items()}
    numbers["truncated"] = repeated["truncated"].astype(np.int32)
    found = jax.jit(lambda flags: call(ja.gae, inputs | flags))(numbers)
    assert_close(found, on_shortened_runs(ja.gae, inputs | repeated))


@pytest.mark.parametrize(
    ("shape", "name", "wrong"),
    [
        ((4, 4), "values", (4, 4, 1)),
        ((4, 4), "active", (4,)),
        ((4, 4), "terminated", (4, 4, 2)),
        ((4, 4, 4), "terminated", (4,)),
        ((4, 4, 4), "active", ()),
        ((4, 3, 2), "valid", (4, 2)),
        ((4, 3, 2), "valid", (4, 3, 1)),
        ((4, 4, 4), "values", (4, 4)),
        ((4, 4, 4), "discount", (4, 4)),
    ],
)
def test_nothing_else_is_broadcast(shape, name, wrong):
    with pytest.raises(ValueError, match=f"{name}: expected shape"):
        call(ja.gae, random_inputs(0, shape) | {name: np.ones(wrong)})


def test_a_discount_stops_at_minus_one_and_lambda_at_zero():
    options = dict(terminated=[0, 0, 1], truncated=None)
    assert ja.discounted_returns([0, 0, 1], discount=-1, **options).tolist() == [1, -1, 1]
    with pytest.raises(ValueError, match=r"discount.*\[-1, 1\].*-1\.5"):
        ja.discounted_returns([0, 0, 1], discount=[1, -1.5, 1], **options)
    with pytest.raises(ValueError, match=r"lambda_.*\[0, 1\]"):
        call(ja.gae, KNOWN, lambda_=-0.5)


@every_target
def test_truncated_must_be_given_and_shapes_must_agree(target):
    inputs = random_inputs(0, (4, 4), hole=0)
    with pytest.raises(TypeError, match="truncated"):
        call(target, {k: x for k, x in inputs.items() if k != "truncated"})
    for name in set(inspect.signature(target).parameters) & {*NUMBERS[1:], "truncated", "valid"}:
        with pytest.raises(ValueError, match=rf"{name}: expected shape \(4, 4\)"):
            call(target, inputs | {name: inputs[name][0]})
    with pytest.raises(ValueError, match=r"discount.*\[-1, 1\]"):
        call(target, inputs, discount=1.5)


def test_complex_numbers_are_refused_rather_than_halved():
    steps, odd = ja.Steps(None, None, [1.0], [True]), np.array([1j])
    for name, use in {
        "values": lambda: call(ja.gae, KNOWN, values=np.full(4, 1j), lambda_=1),
        "discount": lambda: call(ja.discounted_returns, KNOWN, discount=0.5j),
        "reward": lambda: steps.replace(reward=odd),
        "next_values": lambda: ja.pack_history(steps, 1, next_values=odd),
        "x": lambda: ja.masked_mean(odd, [True]),
    }.items():
        with pytest.raises(TypeError, match=f"{name}: expected real numbers"):
            use()


@pytest.mark.parametrize("target", [ja.vtrace, ja.retrace])
def test_a_negative_ratio_is_refused_or_gives_nan(target):
    inputs = KNOWN | {"q_values": KNOWN["values"], "ratios": np.array([1, -0.5, 1, 1])}
    with pytest.raises(ValueError, match=r"ratios.*-0\.5.*jnp\.exp"):
        call(target, inputs)
    chex.assert_tree_all_finite(call(target, inputs, valid=[1, 0, 1, 1]))
    found = jax.jit(lambda x: call(target, inputs, ratios=x))(inputs["ratios"])
    assert np.isnan(jax.tree.leaves(found)[0]).tolist() == [1, target is ja.vtrace, 0, 0]


@pytest.mark.parametrize("name", ["clip_rho", "clip_pg_rho"])
def test_a_negative_clip_is_refused_or_gives_nan(name):
    def advantages(clip):
        return call(ja.vtrace, KNOWN | {name: clip})[0]

    with pytest.raises(ValueError, match=name):
        advantages(-1.0)
    assert np.isnan(jax.jit(advantages)(-1.0)[0])
    chex.assert_trees_all_equal(advantages(float("inf")), advantages(9))


def test_quantiles_are_told_to_be_mapped():
    def returns(values):
        return call(ja.n_step_returns, KNOWN, next_values=values, n=3)

    quantiles = np.outer(KNOWN["next_values"], [1, 0])
    with pytest.raises(ValueError, match=r"next_values.*jax\.vmap\(f, -1, -1\)"):
        returns(quantiles)
    assert jax.vmap(returns, -1, -1)(quantiles).T.tolist() == [[4, 6, 5, 4], [2, 2, 5, 4]]
