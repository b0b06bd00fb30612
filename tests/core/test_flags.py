"""Under a trace, a flag that is neither 0 nor 1 gives NaN, and one that is gives what it should."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxagents as ja

X, NEVER = np.arange(1.0, 5), np.zeros(4, bool)


def returns(**flags):
    flags = {"terminated": NEVER, "truncated": None} | flags
    return ja.lambda_returns(X, next_values=X, lambda_=0.5, discount=0.5, **flags)


def packed(**flags):
    return ja.pack_history(ja.Steps(None, None, X, **{"terminated": NEVER} | flags), 0.5).returns


def unrolled(**flags):
    return ja.unroll(lambda c, x: (c + x, c + x), 0.0, X, initial_carry=0.0, **flags)[1]


def collected(flags):
    def step(key, t, action, flags):
        return t + 1, 0.0, 1.0, flags[t], False, {}

    spec = ja.specs.TensorSpec(())
    collector = ja.envs.Collector(lambda *_: (0, 0.0), step, 1, action_spec=spec)
    state = collector.init(jax.random.key(0), jnp.asarray(flags))
    return collector.collect(state, lambda *_: (None, jnp.zeros(1), None), None, 4)[2].reward


USES = {
    "terminated": lambda flags: returns(terminated=flags),
    "truncated": lambda flags: returns(truncated=flags),
    "valid": lambda flags: returns(valid=flags),
    "Steps.terminated": lambda flags: packed(terminated=flags),
    "Steps.is_first": lambda flags: packed(is_first=flags),
    "replace": lambda flags: ja.Steps(None, None, X, NEVER).replace(valid=flags).reward,
    "unroll is_first": lambda flags: unrolled(is_first=flags),
    "unroll valid": lambda flags: unrolled(valid=flags),
    "masked_mean": lambda flags: ja.masked_mean(X, flags),
    "its gradient": lambda flags: jax.grad(ja.masked_mean)(X, flags),
    "standardize": lambda flags: ja.standardize(X, flags),
    "moments": lambda flags: ja.RunningMoments.init(0.0).update(X, flags).mean,
    "collector": collected,
}


@pytest.mark.parametrize("name", USES)
def test_a_traced_number_as_a_flag(name):
    use, flags = jax.jit(USES[name]), np.float32([0, 1, 1, 0])
    chex.assert_trees_all_close(use(flags), USES[name](flags > 0))
    for wrong in (0.01, 2, -1, np.nan):
        assert np.isnan(use(np.float32([0, wrong, 1, 0]))).any()


def test_the_nan_stays_in_its_episode_and_out_of_padding():
    use = jax.jit(lambda flags: returns(terminated=flags, valid=np.array([1, 1, 1, 0], bool)))
    assert np.isnan(use(np.float32([1, 0.5, 0, np.nan]))).tolist() == [0, 1, 0, 0]


def test_boolean_flags_pay_nothing():
    program = jax.make_jaxpr(lambda flags: (returns(terminated=flags), packed(terminated=flags)))
    assert "nan" not in str(program(NEVER))
    assert "nan" in str(program(np.zeros(4)))
