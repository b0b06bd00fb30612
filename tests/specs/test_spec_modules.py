"""The functions that keep TF-Agents' names."""

import collections
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization

from jaxagents import Steps, specs
from jaxagents.specs import (
    ArraySpec,
    BoundedArraySpec,
    BoundedTensorSpec,
    TensorSpec,
    array_spec,
    bandit_spec_utils,
    tensor_spec,
)
from jaxagents.specs.distribution_spec import (
    DistributionSpec,
    deterministic_distribution_from_spec,
    nested_distributions_from_specs,
)

Pair = collections.namedtuple("Pair", "left right")
HOST = Pair(ArraySpec((2,), np.float64, "a"), {"b": BoundedArraySpec((2,), np.int8, 0, [1, 2])})
DEVICE = Pair(TensorSpec(2, np.float64, "a"), {"b": BoundedTensorSpec(2, np.int8, 0, [1, 2])})


def test_changing_family():
    assert specs.from_spec(HOST) == DEVICE and tensor_spec.to_array_spec(DEVICE) == HOST
    assert tensor_spec.to_nest_array_spec(DEVICE).left.name == "a"
    assert specs.from_spec(DEVICE).left is DEVICE.left
    with pytest.raises(ValueError, match=r"spec\[1\].*found ndarray"):
        specs.from_spec([HOST, np.zeros(2)])


def test_map_specs_sees_what_tree_map_passes_by():
    assert jax.tree.leaves(HOST) == []
    assert specs.map_specs(specs.is_bounded, HOST) == (False, {"b": True})
    assert specs.map_specs(specs.is_discrete, DEVICE) == (False, {"b": True})
    assert specs.map_specs(specs.is_continuous, DEVICE) == (True, {"b": False})
    repeated = specs.map_specs(lambda spec, n: spec.shape * n, HOST, Pair(2, {"b": 0}))
    assert repeated == ((2, 2), {"b": ()})
    with pytest.raises(TypeError, match=r"specs\[0\]"):
        specs.map_specs(repr, ["float32"])


def test_outer_dimensions():
    batched = tensor_spec.add_outer_dim(tensor_spec.add_outer_dims_nest(HOST, [5, 1]))
    assert batched.right["b"] == BoundedTensorSpec((None, 5, 1, 2), np.int8, 0, [1, 2])
    assert tensor_spec.remove_outer_dims_nest(batched, 3) == DEVICE
    assert array_spec.add_outer_dims_nest(HOST, (5,)).left == ArraySpec((5, 2), np.float64)
    tiled = BoundedTensorSpec((3, 2), np.int8, 0, [[1, 2]] * 3)
    assert tensor_spec.remove_outer_dims_nest(tiled, 1) == DEVICE.right["b"]
    with pytest.raises(ValueError, match=r"spec\.right\['b'\]: expected the same bounds"):
        tensor_spec.remove_outer_dims_nest(HOST, 1)
    with pytest.raises(ValueError, match=r"spec\.left: expected at least 2"):
        tensor_spec.remove_outer_dims_nest(HOST, 2)
    with pytest.raises(ValueError, match="a list or a tuple"):
        tensor_spec.add_outer_dims_nest(HOST, 5)


def test_with_dtype():
    assert tensor_spec.with_dtype(HOST, "f").right["b"] == BoundedTensorSpec(2, "f", 0, [1, 2])
    with pytest.raises(ValueError, match=r"spec\.right\['b'\]: maximum"):
        tensor_spec.with_dtype(HOST, bool)


def test_checking_a_nest_exactly():
    good = Pair(np.zeros(2), {"b": jnp.array([1, 2], np.int8)})
    assert array_spec.check_arrays_nest(good, HOST) and array_spec.check_arrays_nest(good, DEVICE)
    array_spec.assert_arrays_spec_nest(good, HOST)
    for bad, error, message in [
        (good._replace(right={"b": np.int8([2, 2])}), ValueError, r"right\['b'\].*\[2, 2\]"),
        (good._replace(left=np.zeros((1, 2))), ValueError, r"arrays\.left.*shape \(1, 2\)"),
        (good._replace(right={}), ValueError, "found nothing"),
        (tuple(good), TypeError, "expected a Pair, found tuple"),
    ]:
        assert not array_spec.check_arrays_nest(bad, HOST)
        with pytest.raises(error, match=message):
            array_spec.assert_arrays_spec_nest(bad, HOST)


@pytest.mark.parametrize("leaf", ["text", 3, np.zeros(1), np.float32])
def test_a_leaf_that_is_no_spec_matches_nothing(leaf):
    for arrays, spec in (np.zeros(1), leaf), ({"a": [np.zeros(1)]}, {"a": [leaf]}):
        assert array_spec.check_arrays_nest(arrays, spec) is False
        with pytest.raises(TypeError, match="the spec of arrays"):
            array_spec.assert_arrays_spec_nest(arrays, spec)


def test_bounded_samplers_want_one_bounded_spec():
    point = BoundedArraySpec((), np.int8, 4, 4)
    for module, seed in (tensor_spec, 0), (array_spec, np.random.default_rng(0)):
        assert module.sample_bounded_spec(point, seed) == 4
        with pytest.raises(TypeError, match="one bounded spec"):
            module.sample_bounded_spec(HOST.left, seed)


def test_placeholders_compile_a_function_that_takes_samples(x64):
    placeholders = tensor_spec.to_nest_placeholder(HOST, outer_dims=(3,))
    compiled = jax.jit(lambda x: x.left + x.right["b"].astype(float)).lower(placeholders).compile()
    filled = tensor_spec.to_nest_placeholder(HOST, default=[1, 2], outer_dims=(3,))
    assert compiled(filled).tolist() == [[2, 4]] * 3
    assert specs.outer_rank(HOST, placeholders) == 1
    for default in 300, 0.5, [1, 2, 3]:
        with pytest.raises(ValueError, match="the default of spec"):
            tensor_spec.to_placeholder_with_default(default, HOST.right["b"])


def test_bandit_specs():
    spec = bandit_spec_utils.create_per_arm_observation_spec(3, 2, 7, True)
    counts = BoundedTensorSpec((), np.int32, 1, 7)
    assert spec == {"global": TensorSpec(3), "per_arm": TensorSpec((7, 2)), "num_actions": counts}
    assert bandit_spec_utils.get_context_dims_from_spec(spec, True) == (3, 2)
    assert bandit_spec_utils.get_context_dims_from_spec(counts, False) == (1, 0)
    with pytest.raises(TypeError, match="accepts_per_arm_features=True"):
        bandit_spec_utils.get_context_dims_from_spec(spec, False)
    with pytest.raises(ValueError, match="max_num_actions"):
        bandit_spec_utils.create_per_arm_observation_spec(3, 2, None, True)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_dropping_arms_from_steps(wrap):
    seen = specs.zero_spec_nest(bandit_spec_utils.create_per_arm_observation_spec(3, 2, 7), (4,))
    steps = Steps(seen, np.zeros(4), np.ones(4), np.ones(4, bool), next_observation=dict(seen))
    dropped = wrap(bandit_spec_utils.drop_arm_observation)(steps)
    assert list(dropped.observation) == list(dropped.next_observation) == ["global"]
    assert "per_arm" in steps.observation
    with pytest.raises(KeyError, match="per_arm"):
        bandit_spec_utils.drop_arm_observation(dropped)


def test_distrax_builders_under_transformations():
    distrax = pytest.importorskip("distrax")
    vector = TensorSpec(2)

    def normal(scale):
        return DistributionSpec(distrax.Normal, {"loc": vector}, vector, scale=scale)

    @jax.jit
    @chex.assert_max_traces(1)
    def log_prob(spec, loc):
        return spec.build_distribution(loc=loc).log_prob(jnp.ones(2)).sum()

    chex.clear_trace_counter()
    for scale in 2.0, 0.5:
        by_spec, by_loc = jax.grad(log_prob, (0, 1))(normal(scale), jnp.zeros(2))
        np.testing.assert_allclose(by_loc, 1 / scale**2)
        slope = 2 * (1 / scale**3 - 1 / scale)
        np.testing.assert_allclose(by_spec.distribution_parameters["scale"], slope)
        assert by_spec.sample_spec == vector
    spread = jax.vmap(lambda spec: spec.build_distribution(loc=0.0).stddev())
    assert spread(normal(jnp.array([1.0, 3.0]))).tolist() == [1, 3]

    choice = DistributionSpec(distrax.Categorical, {"logits": vector}, None, dtype=jnp.int8)
    draw = jax.jit(lambda spec, logits: spec.build_distribution(logits=logits).mode())
    chex.assert_trees_all_equal(draw(choice, jnp.array([0.0, 9.0])), jnp.int8(1), strict=True)


def test_stored_keywords_are_overridden_saved_and_restored():
    spec = DistributionSpec(dict, {}, TensorSpec(()), scale=np.array(2.0), mode="fast", axes=[1])
    assert spec.build_distribution(mode="slow") == {"scale": 2, "mode": "slow", "axes": [1]}
    assert jax.tree.leaves(spec) == [2]
    blank = jax.tree.map(np.zeros_like, spec)
    restored = serialization.from_bytes(blank, serialization.to_bytes(spec))
    for twin in spec, restored, pickle.loads(pickle.dumps(spec)), jax.jit(lambda x: x)(spec):
        assert twin.build_distribution() == {"scale": 2, "mode": "fast", "axes": [1]}


def test_point_masses_in_a_nest():
    point = deterministic_distribution_from_spec(TensorSpec(2))
    assert point.input_params_spec == {"loc": point.sample_spec}
    loc = jnp.array([1.0, 2.0])
    built = jax.jit(nested_distributions_from_specs)({"a": [point]}, {"a": [{"loc": loc}]})["a"][0]
    assert built.sample().tolist() == [1, 2] and built.sample(3, seed=0).shape == (3, 2)
    assert built.log_prob(np.array([1.0, 0.0])).tolist() == [0, -np.inf]
    with pytest.raises(ValueError, match=r"parameters\[1\]"):
        nested_distributions_from_specs([point, point], [{"loc": loc}])
    with pytest.raises(TypeError, match="expected a list, found tuple"):
        nested_distributions_from_specs([point], ({"loc": loc},))
