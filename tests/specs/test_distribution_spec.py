import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization

from jaxagents.specs import (
    TensorSpec,
)
from jaxagents.specs.distribution_spec import (
    DistributionSpec,
    deterministic_distribution_from_spec,
    nested_distributions_from_specs,
)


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


@pytest.mark.parametrize("run", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_point_mass_takes_sample_axes_and_other_dtypes(run, x64):
    spec = deterministic_distribution_from_spec(TensorSpec((2,), np.int32))
    point = spec.build_distribution(loc=np.int32([1, 5]))
    found = run(lambda x: point.log_prob(x))(np.float32([[1, 5.5], [0, 5]]))
    assert found.tolist() == [[0, -np.inf], [-np.inf, 0]]
