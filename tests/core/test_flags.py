"""Under a trace, a flag that is neither 0 nor 1 gives NaN or an error, and 0 and 1 work."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxagents as ja

X, NEVER = np.arange(1.0, 5), np.zeros(4, bool)
COUNTS = ja.Steps(None, None, [1, 2, 3, 4], NEVER)


def returns(**flags):
    flags = {"terminated": NEVER, "truncated": None} | flags
    return ja.lambda_returns(X, next_values=X, lambda_=0.5, discount=0.5, **flags)


def packed(reward=X, **flags):
    steps = ja.Steps(None, None, reward, **{"terminated": NEVER} | flags)
    return ja.pack_history(steps, 0.5).returns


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
    "integer rewards": lambda flags: packed(X.astype(np.int32), terminated=flags),
    "boolean rewards": lambda flags: packed(X > 2, truncated=flags),
    "replace, integers": lambda flags: ja.pack_history(COUNTS.replace(valid=flags), 0.5).returns,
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


def counted(carry, output, **flags):
    """Counts rows in a carry of one dtype, and gives the count in another."""

    def cell(count, _):
        return count + 1, count.astype(output)

    return ja.unroll(cell, np.zeros((), carry), X, initial_carry=np.zeros((), carry), **flags)


def successors(**flags):
    return ja.unroll_successors(lambda c, x: (c + x, c > 2), 0.0, X, X, initial_carry=0.0, **flags)


WITHOUT_NAN = {
    "attention_mask": lambda **flags: ja.attention_mask(**{"is_first": NEVER} | flags),
    "integers": lambda **flags: counted(np.int32, np.int32, **flags),
    "integer outputs": lambda **flags: counted(np.float32, np.int32, **flags),
    "an integer carry": lambda **flags: counted(np.int32, np.float32, **flags),
    "unroll_successors": successors,
}


@pytest.mark.parametrize("flag", ["is_first", "valid"])
@pytest.mark.parametrize("name", WITHOUT_NAN)
def test_a_result_with_no_nan_raises(name, flag):
    def use(flags):
        return WITHOUT_NAN[name](**{flag: flags})

    compiled, flags = jax.jit(use), np.float32([0, 1, 1, 0])
    chex.assert_trees_all_equal(compiled(flags), use(flags > 0))
    assert "callback" not in str(jax.make_jaxpr(use)(NEVER))
    for wrong in (0.01, 2, -1, np.nan):
        with pytest.raises(Exception, match=f"{flag}: expected booleans, or 0 and 1, found 1 "):
            jax.block_until_ready(compiled(np.float32([0, wrong, 1, 0])))


def test_floats_need_no_callback():
    assert "callback" not in str(jax.make_jaxpr(lambda flags: unrolled(is_first=flags))(X))


def test_an_integer_reward_stays_one_unless_traced_numbers_are_flags():
    def reward(flags):
        return COUNTS.replace(terminated=flags).reward

    assert jax.jit(reward)(NEVER).dtype == reward(np.zeros(4)).dtype == COUNTS.reward.dtype
    chex.assert_trees_all_equal(jax.jit(reward)(np.zeros(4)), X.astype(np.float32), strict=True)
