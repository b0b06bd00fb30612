import functools
import inspect

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxagents as ja
from tests.oracles import METHODS, find_runs, random_flags

TARGETS = [
    ja.discounted_returns,
    ja.lambda_returns,
    ja.n_step_returns,
    ja.gae,
    ja.vtrace,
    ja.retrace,
]
every_target = pytest.mark.parametrize("target", TARGETS, ids=lambda f: f.__name__)
methods = pytest.mark.parametrize("method", METHODS)
NUMBERS = ("rewards", "values", "q_values", "next_values", "ratios", "discount", "lambda_")


def call(target, inputs, **changes):
    inputs = inputs | changes
    return target(**{k: inputs[k] for k in inspect.signature(target).parameters if k in inputs})


def random_inputs(seed, shape, end=0.1, hole=0.1, per_step=True):
    """NaN stands wherever a value must not be read."""
    rng = np.random.default_rng(seed)
    flags = random_flags(rng, shape, end, hole)
    numbers = {name: rng.normal(size=shape) for name in NUMBERS[:4]}
    numbers |= {"ratios": rng.lognormal(size=shape)}
    numbers |= {name: rng.uniform(0.5, 1, shape) for name in ("discount", "lambda_")}
    for x in numbers.values():
        x[~flags["valid"]] = np.nan
    numbers["next_values"][flags["terminated"]] = np.nan
    if not per_step:
        numbers |= {"discount": 0.97, "lambda_": 0.9}
    return flags | numbers | {"n": 6, "clip_rho": 1.5, "clip_pg_rho": 2.0}


def by_definition(target, inputs):
    """Each target as its paper's forward sum, in float64, with no recurrence."""
    shape = inputs["rewards"].shape
    out = np.zeros((2, *shape))
    for run in find_runs(inputs["terminated"], inputs["truncated"], inputs["valid"]):
        rows = tuple(np.array(run).T)
        r, v, q, future, rho, g, lam = (np.broadcast_to(inputs[k], shape)[rows] for k in NUMBERS)
        future, size = np.where(inputs["terminated"][rows], 0, future), len(run)

        def weighted(terms, decays, t):
            return (terms[t:] * np.cumprod([1, *decays[t:-1]])).sum() if t < len(terms) else 0

        def window(t, end, r=r, g=g, future=future):
            return weighted(r[:end], g[:end], t) + g[t:end].prod() * future[end - 1]

        delta, trace = r + g * future - v, g * lam * np.minimum(1, rho)
        for t, row in enumerate(run):
            if target is ja.discounted_returns:
                result = window(t, size)
            elif target is ja.n_step_returns:
                result = window(t, min(t + inputs["n"], size))
            elif target is ja.lambda_returns:
                weights = np.cumprod([1, *lam[t:-1]]) * [*(1 - lam[t:-1]), 1]
                result = weights @ [window(t, end + 1) for end in range(t, size)]
            elif target is ja.gae:
                result = weighted(delta, g * lam, t) + np.array([0, v[t]])
            elif target is ja.vtrace:
                now, later = (weighted(np.minimum(1.5, rho) * delta, trace, s) for s in (t, t + 1))
                result = min(2, rho[t]) * (delta[t] + g[t] * lam[t] * later), v[t] + now
            else:
                decays = g * lam * np.minimum(1, np.roll(rho, -1))
                result = q[t] + weighted(r + g * future - q, decays, t)
            out[(slice(None), *row)] = result
    return tuple(out) if target in (ja.gae, ja.vtrace) else out[0]


def assert_close(found, expected, tolerance=3e-5):
    chex.assert_tree_all_finite(found)
    chex.assert_trees_all_close(found, expected, atol=tolerance, rtol=tolerance)


@every_target
@methods
@pytest.mark.optimized
def test_equals_its_definition(target, method, x64):
    shape, per_step = ((21, 3, 2), True) if x64 else ((75, 5), False)
    for seed, (end, hole) in enumerate([(0.1, 0.1), (0.01, 0), (1, 0), (0.1, 1)]):
        inputs = random_inputs(seed, shape, end, hole, per_step)
        found = call(target, inputs, method=method)
        assert_close(found, by_definition(target, inputs), 1e-12 if x64 else 3e-5)


@every_target
@pytest.mark.parametrize(
    ("shape", "agents"), [((21,), ()), ((21, 3), ()), ((21, 3), (2,)), ((21,), (2,))]
)
def test_the_ends_of_steps_give_their_runs(target, shape, agents):
    rng = np.random.default_rng(3)
    flags, is_first = random_flags(rng, shape), rng.random(shape) < 0.25
    # The oracle is told of each cut as a truncation of the row before it.
    cut = flags | {"truncated": flags["truncated"] | np.roll(is_first, -1, 0)}
    assert find_runs(**cut) == find_runs(**flags, is_first=is_first) != find_runs(**flags)
    inputs = random_inputs(0, shape + agents, end=0, hole=0)
    for name in NUMBERS:
        inputs[name][~flags["valid"]] = np.nan
    inputs["next_values"][flags["terminated"]] = np.nan
    each = {name: np.stack([x] * 2, -1) if agents else x for name, x in cut.items()}
    expected = by_definition(target, inputs | each)

    options = {"is_first": is_first, "reward_axes": len(agents)}
    steps = ja.Steps(None, None, inputs["rewards"], **flags, **options)
    assert steps.ends.keys() == flags.keys()
    found = jax.jit(lambda steps: call(target, inputs, rewards=steps.reward, **steps.ends))(steps)
    assert_close(found, expected)


@functools.cache
def long_runs_and_their_gae(shape, per_step):
    inputs = random_inputs(0, shape, end=0.004, hole=0.002, per_step=per_step)
    return inputs, by_definition(ja.gae, inputs)


@methods
@pytest.mark.parametrize(
    "shape", [(0,), (0, 2), (2, 0), (1,), (9,), (33_003,), (40, 900), (1500, 3), (13, 700)]
)
@pytest.mark.parametrize("per_step", [False, True])
def test_every_loop_shape(shape, method, per_step):
    inputs, expected = long_runs_and_their_gae(shape, per_step)
    assert_close(call(ja.gae, inputs, method=method), expected)


@pytest.mark.parametrize("n", [1, 2, 3, 4, 5, 8, 9, 10**9])
def test_every_window(n):
    inputs = random_inputs(0, (12, 9), end=0.03, hole=0.03) | {"n": n}
    assert_close(call(ja.n_step_returns, inputs), by_definition(ja.n_step_returns, inputs))


@methods
@pytest.mark.lenient
def test_equals_rlax(method):
    rlax = pytest.importorskip("rlax")
    x = random_inputs(0, (40,), hole=0) | {"truncated": None, "method": method}
    x["next_values"] = np.append(x["values"][1:], 0.7)
    x["lambda_"] = lam = 0.8
    r, v, q, future, rho = (jnp.asarray(x[k]) for k in NUMBERS[:5])
    g = jnp.asarray(x["discount"] * ~x["terminated"])
    assert_close(call(ja.discounted_returns, x), rlax.discounted_returns(r, g, future))
    assert_close(call(ja.lambda_returns, x), rlax.lambda_returns(r, g, future, lam))
    assert_close(call(ja.n_step_returns, x), rlax.n_step_bootstrapped_returns(r, g, future, 6))
    gae = rlax.truncated_generalized_advantage_estimation(r, g, lam, jnp.append(v, 0.7))
    assert_close(call(ja.gae, x), (gae, gae + v))
    theirs = rlax.vtrace_td_error_and_advantage(v, future, r, g, rho, lam, 1.5, 2.0)
    assert_close(call(ja.vtrace, x), (theirs.pg_advantage, theirs.errors + v))
    traces = lam * jnp.minimum(1, rho[1:])
    retrace = rlax.general_off_policy_returns_from_q_and_v(q[1:], future, r, g, traces)
    assert_close(call(ja.retrace, x), retrace)


KNOWN = {
    "rewards": [1, 2, 3, 4],
    "values": [2, 4, 20, 6],
    "next_values": [4, 8, 6, np.nan],
    "ratios": [2, 0.5, 1, 1],
    "terminated": [0, 0, 0, 1],
    "truncated": [0, 1, 0, 0],
    "discount": 0.5,
}


@methods
def test_known_values_across_a_truncation(method):
    assert call(ja.gae, KNOWN, lambda_=0.5, method=method)[0].tolist() == [1.5, 2, -14.5, -2]
    advantages, targets = call(ja.vtrace, KNOWN, method=method)
    assert (targets.tolist(), advantages.tolist()) == ([3.5, 5, 5, 4], [1.5, 1, -15, -2])
    assert call(ja.n_step_returns, KNOWN, n=3, method=method).tolist() == [4, 6, 5, 4]


@methods
def test_narrow_rewards_sum_in_float32(method, x64):
    def returns(rewards, discount):
        ends = {"terminated": np.zeros(len(rewards), bool), "truncated": None}
        return ja.discounted_returns(rewards, discount=discount, **ends, method=method)

    np.testing.assert_array_equal(
        returns(np.ones(3, np.int32), 0.5), np.float32([1.75, 1.5, 1]), strict=True
    )
    assert returns(jnp.ones(1000, jnp.bfloat16), 0.999)[0] == pytest.approx(632.3, abs=0.05)


@every_target
@methods
def test_gradients_equal_finite_differences(target, method):
    inputs = random_inputs(1, (19, 2))
    numbers = {name: inputs[name] for name in NUMBERS}
    rng = np.random.default_rng(0)
    direction, weights = {k: rng.normal(size=(19, 2)) for k in NUMBERS}, rng.normal(size=(19, 2))

    def loss(numbers, stop_gradient=False):
        found = call(target, inputs | numbers, method=method, stop_gradient=stop_gradient)
        return sum((x * weights).sum() for x in jax.tree.leaves(found))

    def slow(h):
        moved = {k: numbers[k] + h * direction[k] for k in NUMBERS}
        return (np.asarray(by_definition(target, inputs | moved)) * weights).sum()

    grads = jax.jit(jax.grad(loss))(numbers)
    chex.assert_tree_all_finite(grads)
    along = sum((grads[k] * direction[k]).sum() for k in NUMBERS)
    assert along == pytest.approx((slow(1e-7) - slow(-1e-7)) / 2e-7, rel=1e-3)
    assert not any(x.any() for x in jax.jit(jax.grad(lambda x: loss(x, True)))(numbers).values())


@every_target
@methods
def test_a_nan_stays_in_its_episode(target, method):
    inputs = random_inputs(0, (75, 5), end=0, hole=0, per_step=False)
    inputs["truncated"][[29, 39]] = True
    for name in NUMBERS[:5]:
        inputs[name][30:40] = np.nan
    for found in jax.tree.leaves(call(target, inputs, method=method)):
        assert np.flatnonzero(np.isnan(found).any(1)).tolist() == list(range(30, 40))


def test_vmap_over_objectives_and_discounts():
    inputs = random_inputs(0, (10, 3), per_step=False)
    rewards, discounts = inputs["rewards"][..., None] * [1, -2], np.array([0.5, 0.9])
    mapped = jax.vmap(lambda r, g: call(ja.gae, inputs, rewards=r, discount=g), -1, -1)(
        rewards, discounts
    )
    for i in range(2):
        expected = by_definition(
            ja.gae, inputs | {"rewards": rewards[..., i], "discount": discounts[i]}
        )
        assert_close(tuple(x[..., i] for x in mapped), expected)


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


@methods
def test_a_nan_decay_stays_in_its_episode_of_a_long_stream(method):
    inputs = random_inputs(0, (2**15,), end=0, hole=0)
    inputs["truncated"][[9, 20]], inputs["ratios"][11] = True, np.nan
    assert np.flatnonzero(np.isnan(call(ja.vtrace, inputs, method=method)[1])).tolist() == [10, 11]


@pytest.mark.parametrize("length", [2**15, 2**15 + 5])
@pytest.mark.parametrize("discount", [1.0, 0.5, 0.0])
@pytest.mark.optimized
def test_runs_that_cross_the_joints_of_a_long_stream(length, discount):
    """It is solved in eight parts. Runs end just before, at and just after joints, and span one."""
    ends, size = np.zeros(length, bool), -(-length // 8)
    ends[[size - 2, 2 * size - 1, 3 * size, 6 * size + 9, -1]] = True
    last = np.flatnonzero(ends)
    left = last[np.searchsorted(last, np.arange(length))] + 1 - np.arange(length)
    expected = left if discount == 1 else (1 - discount**left) / (1 - discount)
    options = dict(discount=discount, terminated=ends, truncated=None, method="sequential")
    assert_close(ja.discounted_returns(np.ones(length), **options), expected)
    rewards = np.where(np.arange(length) == 6 * size, np.nan, 1)
    spoiled = np.flatnonzero(np.isnan(ja.discounted_returns(rewards, **options)))
    assert spoiled.tolist() == list(range(3 * size + 1, 6 * size + 1))


@pytest.mark.parametrize("mapped", ["rewards", "discount", "terminated"])
def test_long_streams_map_over_any_argument(mapped):
    inputs = [random_inputs(seed, (2**15,), end=0.01, hole=0) for seed in (0, 1)]
    shared = inputs[0] | {"next_values": None}
    options = np.stack([x[mapped] for x in inputs])

    def returns(x):
        return call(ja.discounted_returns, shared | {mapped: x})

    assert_close(jax.vmap(returns)(options), jnp.stack([returns(x) for x in options]))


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
