import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxagents import specs
from jaxagents.specs import ArraySpec, BoundedArraySpec, BoundedTensorSpec, TensorSpec, array_spec

NEST = {
    "choice": BoundedTensorSpec((), np.int32, 0, 4),
    "offset": BoundedTensorSpec((), np.int32, -2, 1),
    "parts": (
        BoundedTensorSpec((2,), np.float32, [-1, 0], [1, np.inf]),
        BoundedTensorSpec((2, 2), np.uint8, 0, 255),
        BoundedTensorSpec((2,), np.int32, 1, [2, 5]),
        BoundedTensorSpec((2,), bool, False, True),
        BoundedTensorSpec((), np.int32, -(2**31), 2**31 - 1),
        BoundedTensorSpec((), np.int32, 0, 2**31 - 1),
    ),
}


@pytest.fixture
def gym():
    return pytest.importorskip("gymnasium").spaces


@pytest.fixture
def gymnax():
    return pytest.importorskip("gymnax")


def test_gymnasium_spaces_survive_a_round_trip(gym):
    space = gym.Dict(
        z=gym.Discrete(4, start=-2),
        box=gym.Box(np.float32([-np.inf, 0]), np.float32([np.inf, 2])),
        image=gym.Box(0, 255, (4, 4, 3), np.uint8),
        pair=gym.Tuple([gym.MultiBinary(3), gym.MultiBinary((2, 2))]),
        dials=gym.MultiDiscrete([[2, 3], [4, 1]], start=[[0, -1], [5, 0]]),
    )
    spec = specs.from_gymnasium(space)
    assert spec["z"] == BoundedTensorSpec((), np.int64, -2, 1)
    assert spec["dials"].maximum.tolist() == [[1, 1], [8, 0]]
    assert specs.to_gymnasium(spec) == space
    space.seed(0)
    rng = np.random.default_rng(0)
    for _ in range(30):
        specs.validate(spec, space.sample())
        assert space.contains(array_spec.sample_spec_nest(spec, rng))


def test_specs_survive_gymnasium(gym):
    assert specs.from_gymnasium(specs.to_gymnasium(NEST)) == NEST
    for spec in TensorSpec((2,), np.float64), BoundedArraySpec((2,), np.float64):
        assert specs.to_gymnasium(spec) == gym.Box(-np.inf, np.inf, (2,), np.float64)


def test_gymnasium_refusals(gym):
    for space in gym.Text(3), gym.Sequence(gym.Discrete(2)), gym.OneOf([gym.Discrete(2)]):
        with pytest.raises(TypeError, match=rf"space\['a'\]\[0\].*{type(space).__name__}"):
            specs.from_gymnasium(gym.Dict(a=gym.Tuple([space])))
    for spec, error, message in [
        (TensorSpec((None,)), ValueError, "known dimensions"),
        (TensorSpec((), jnp.bfloat16), TypeError, "bfloat16"),
        (None, TypeError, "NoneType"),
    ]:
        with pytest.raises(error, match=rf"spec\['a'\].*{message}"):
            specs.to_gymnasium({"a": spec})


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "Breakout-MinAtar"])
def test_real_gymnax_spaces(gymnax, name):
    env, params = gymnax.make(name)
    key = jax.random.key(0, impl="unsafe_rbg")  # It compiles far sooner than the default.
    seen = specs.from_gymnax(env.observation_space(params))
    assert seen.is_compatible_with(jax.eval_shape(lambda: env.reset(key, params)[0]))
    actions = env.action_space(params)
    draws = specs.sample_spec_nest(specs.from_gymnax(actions), key, (100,))
    assert jax.vmap(actions.contains)(draws).all()
    specs.validate(specs.from_gymnax(actions), jax.vmap(actions.sample)(jax.random.split(key, 100)))


def test_specs_survive_gymnax(gymnax, x64):
    spaces = gymnax.environments.spaces
    space = specs.to_gymnax(NEST)
    assert isinstance(space.spaces["choice"], spaces.Discrete) and space.spaces["choice"].n == 5
    assert specs.from_gymnax(space) == NEST
    assert specs.to_gymnax(BoundedArraySpec((), np.int64, 0, 1)).dtype == jnp.asarray(0).dtype
    with pytest.raises(TypeError, match=r"space\[0\].*Space"):
        specs.from_gymnax(spaces.Tuple([spaces.Space()]))
    with pytest.raises(TypeError, match="maximum: expected concrete"):
        jax.jit(lambda high: specs.from_gymnax(spaces.Box(0, high, ())))(1.0)


def test_dm_env():
    dm = pytest.importorskip("dm_env.specs")
    nest = NEST | {"free": TensorSpec((3,), np.float64, "free")}
    converted = specs.to_dm_env(nest)
    assert converted["choice"].num_values == 5 and converted["free"] == dm.Array((3,), np.float64)
    assert specs.from_dm_env(converted) == nest
    sample = array_spec.sample_spec_nest(nest, np.random.default_rng(0))
    jax.tree.map(lambda spec, value: spec.validate(value), converted, sample)
    with pytest.raises(TypeError, match=r"spec\['text'\].*StringArray"):
        specs.from_dm_env({"text": dm.StringArray(())})
    with pytest.raises(ValueError, match=r"spec\[0\].*known dimensions"):
        specs.to_dm_env([ArraySpec((None,), np.int8)])


def test_the_error_for_a_foreign_spec_names_a_fix_that_works():
    foreign = pytest.importorskip("dm_env.specs").DiscreteArray(4)
    with pytest.raises(ValueError, match=r"BoundedTensorSpec\.from_spec"):
        specs.from_spec(foreign)
    assert BoundedTensorSpec.from_spec(foreign) == BoundedTensorSpec((), np.int32, 0, 3)
