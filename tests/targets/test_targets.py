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


@pytest.mark.parametrize("n", [1, 2, 3, 4, 5, 8, 9, 10**9])
def test_every_window(n):
    inputs = random_inputs(0, (12, 9), end=0.03, hole=0.03) | {"n": n}
    assert_close(call(ja.n_step_returns, inputs), by_definition(ja.n_step_returns, inputs))


@pytest.mark.lenient
def test_equals_rlax():
    rlax = pytest.importorskip("rlax")
    x = random_inputs(0, (40,), hole=0) | {"truncated": None}
    x["next_values"] = np.append(x["values"][1:], 0.7)
    x["lambda_"] = lam = 0.8

    @jax.jit
    def theirs(r, v, q, future, rho, g):
        gae = rlax.truncated_generalized_advantage_estimation(r, g, lam, jnp.append(v, 0.7))
        vtrace = rlax.vtrace_td_error_and_advantage(v, future, r, g, rho, lam, 1.5, 2.0)
        traces = lam * jnp.minimum(1, rho[1:])
        return {
            "discounted_returns": rlax.discounted_returns(r, g, future),
            "lambda_returns": rlax.lambda_returns(r, g, future, lam),
            "n_step_returns": rlax.n_step_bootstrapped_returns(r, g, future, 6),
            "gae": (gae, gae + v),
            "vtrace": (vtrace.pg_advantage, vtrace.errors + v),
            "retrace": rlax.general_off_policy_returns_from_q_and_v(q[1:], future, r, g, traces),
        }

    expected = theirs(*(x[k] for k in NUMBERS[:5]), x["discount"] * ~x["terminated"])
    for method in METHODS:
        assert_close({f.__name__: call(f, x, method=method) for f in TARGETS}, expected)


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
