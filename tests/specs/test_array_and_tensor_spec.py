"""The functions that keep TF-Agents' names."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxagents import specs
from jaxagents.specs import (
    ArraySpec,
    BoundedArraySpec,
    BoundedTensorSpec,
    TensorSpec,
    array_spec,
    tensor_spec,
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
