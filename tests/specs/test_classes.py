import copy
import pickle
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization, struct

from jaxagents import specs
from jaxagents.specs import ArraySpec, BoundedArraySpec, BoundedTensorSpec, TensorSpec
from tests.oracles import import_nnx

both_bounded = pytest.mark.parametrize("bounded", [BoundedArraySpec, BoundedTensorSpec])


class Labelled(BoundedTensorSpec):
    def __init__(self, labels):
        super().__init__((), np.int32, 0, len(labels) - 1)
        self.labels = labels


@both_bounded
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (((3,), "float32", [0, 0], 1), ValueError, "minimum is not compatible"),
        (((1,), "float32", 0, [1, 2]), ValueError, "maximum is not compatible"),
        (((None,), "float32", 0, [1, 2]), ValueError, "not compatible"),
        (((2,), "int8", [0, 5], 4), ValueError, "min has values greater than max"),
        (((), "uint8", 0, 256), ValueError, "from 0 to 255.*found 256"),
        (((), "uint64", 0, 2**64), ValueError, "found 18446744073709551616"),
        (((), "int64", 0, 2.0**63), ValueError, "maximum"),
        (((), "int32", 0.5, 2), ValueError, "whole numbers.*0.5"),
        (((), "int32", 0, np.inf), ValueError, "found inf"),
        (((), "bool", 0, 2), ValueError, "from 0 to 1"),
        (((), "float16", 0, 1e5), ValueError, "65504"),
        (((), "float64", 0, 10**400), ValueError, "maximum"),
        (((), "float32", np.nan, 1), ValueError, "found nan"),
        (((), "float32", np.inf, np.inf), ValueError, "finite value"),
        (((), "float32", "0", 1), TypeError, "real numbers"),
        (((), "complex64", 0, 1), TypeError, "no order"),
        (((), str, 0, 1), TypeError, "numbers or booleans"),
        (((), None, 0, 1), TypeError, "a dtype"),
        (((2, -1), "int8", 0, 1), ValueError, r"shape\[1\]"),
        (((2.5,), "int8", 0, 1), TypeError, r"shape\[0\]"),
        ((None, "int8", 0, 1), ValueError, "rank must be known"),
    ],
)
def test_bad_arguments(bounded, arguments, error, message):
    with pytest.raises(error, match=message):
        bounded(*arguments)


def test_traced_bounds_are_refused():
    with pytest.raises(TypeError, match="maximum: expected concrete"):
        jax.jit(lambda high: BoundedTensorSpec((), np.float32, 0, high))(1.0)


@both_bounded
def test_order_of_bounds_agrees_with_broadcasting(bounded):
    rng = np.random.default_rng(0)
    shapes = [(), (3,), (2, 1), (1, 3), (2, 3)]
    outcomes = set()
    for _ in range(200):
        low, high = (rng.integers(n, n + 4, shapes[rng.integers(5)]) for n in (0, 2))
        try:
            bounded((2, 3), np.int8, low, high)
            refused = False
        except ValueError:
            refused = True
        assert refused == np.any(low > high)
        outcomes.add(refused)
    assert outcomes == {True, False}


@both_bounded
def test_huge_integers_stay_exact(bounded):
    spec = bounded((2,), np.uint64, [0, 2**63 + 1], [2**64 - 1, 2**63 + 3])
    assert spec.minimum.tolist() == [0, 2**63 + 1]
    assert spec.num_values.tolist() == [2**64, 3]
    assert bounded((2,), np.int8, -128, 127).num_values.tolist() == [256, 256]
    assert bounded((), np.float32, 0, 1).num_values is None


def test_only_tensor_specs_keep_infinities():
    assert BoundedTensorSpec((), np.float16, 0, np.inf).maximum == np.inf
    assert BoundedArraySpec((), np.float16, 0, np.inf).maximum == 65504


@both_bounded
def test_specs_cannot_be_changed(bounded):
    high = np.array([1, 2])
    spec = bounded((2,), np.int64, 0, high, "a")
    high[:] = 9
    for twin in spec, copy.deepcopy(spec), pickle.loads(pickle.dumps(spec)):
        assert twin == spec and twin.maximum.tolist() == [1, 2]
        with pytest.raises(ValueError):
            twin.maximum.setflags(write=True)
        with pytest.raises(AttributeError):
            twin.shape = ()


def test_equality_and_hash():
    spellings = [(0.0, 6, "a"), ([-0.0, 0.0], [6, 6], "b")]
    assert len({BoundedArraySpec((2,), "float32", *rest) for rest in spellings}) == 1
    assert len({BoundedTensorSpec((2,), "float32", *rest) for rest in spellings}) == 2
    plain = {ArraySpec((), "int8"), TensorSpec((), "int8")}
    bounded = {BoundedArraySpec((), "int8"), BoundedArraySpec((), "int8", 0)}
    assert len(plain | bounded) == 4


def test_jit_hands_back_the_very_spec_and_traces_once_for_each():
    traces = []

    @jax.jit
    def through(spec):
        traces.append(spec)
        return spec, jnp.zeros(int(spec.num_values.max()))

    def variants():
        yield BoundedArraySpec((2,), np.int32, 0, 3, "a")
        yield BoundedArraySpec((2,), np.int32, 0, 3, "b")
        yield BoundedArraySpec((2,), np.int32, 0, [3, 3], "b")
        yield BoundedTensorSpec((2,), np.int32, 0, [3, 3], "b")
        yield Labelled(["stay", "go"])
        yield Labelled(["left", "right"])
        yield Labelled(np.array([1, 2]))

    for spec in [*variants(), *variants()]:
        back, zeros = through(spec)
        assert repr(back) == repr(spec)
        assert np.array_equal(getattr(back, "labels", 0), getattr(spec, "labels", 0))
        chex.assert_shape(zeros, (spec.maximum.max() + 1,))
    assert len(traces) == 7


@struct.dataclass
class State:
    spec: dict
    weight: jax.Array


def test_a_spec_rides_in_a_state_through_scan_vmap_and_grad():
    spec = {"torque": BoundedTensorSpec((), np.float32, -1, 5)}

    def loss(state):
        def double(state, _):
            return state.replace(weight=specs.clip(state.spec["torque"], 2 * state.weight)), None

        return jax.lax.scan(double, state, length=2)[0].weight

    gradient = jax.vmap(jax.grad(loss))(State(spec, jnp.array([1.0, 2.0])))
    assert gradient.spec == spec and gradient.weight.tolist() == [4, 0]


def test_a_spec_survives_flax_serialization():
    spec = {"a": ArraySpec((2,), np.int8), "b": [Labelled(["x", "y"]), TensorSpec(())]}
    saved = serialization.to_bytes(State(spec, jnp.array(3.0)))
    restored = serialization.from_bytes(State(spec, jnp.array(0.0)), saved)
    assert restored.spec == spec and restored.weight == 3


def test_a_spec_can_be_an_attribute_of_an_nnx_module():
    nnx = import_nnx()

    class Head(nnx.Module):
        def __init__(self):
            self.spec = BoundedTensorSpec((), np.float32, 0, 2)
            self.bias = nnx.Param(jnp.array(5.0))

    assert nnx.jit(lambda head: specs.clip(head.spec, head.bias[...]))(Head()) == 2


def test_check_array_is_exact_for_numpy_and_canonical_for_jax(x64):
    spec = BoundedArraySpec((), np.int64, 0, 2**40 + 2)
    assert spec.check_array(5) and spec.check_array(jnp.asarray(5))
    assert not spec.check_array(np.int32(5)) and not spec.check_array(jnp.asarray(-1))
    assert not spec.check_array([5]) and not spec.check_array(np.array([5]))
    with pytest.raises(TypeError, match=r"specs\.contains"):
        jax.jit(spec.check_array)(5)


def test_compatibility(x64):
    spec = TensorSpec((None, 2), np.float64)
    for other in jnp.zeros((3, 2)), np.zeros((3, 2)), ArraySpec((5, None), np.float64):
        assert spec.is_compatible_with(other)
    for other in np.zeros((3, 2), np.float32), jnp.zeros(2), TensorSpec((3, 2)), None:
        assert not spec.is_compatible_with(other)


def test_importing_and_describing_load_nothing_optional():
    code = """
import sys
from jaxagents import specs
specs.BoundedTensorSpec((2,), 'bfloat16', 0, [1, 2])
print([m for m in ('google.protobuf', 'gymnasium', 'gymnax', 'dm_env') if m in sys.modules])
import jax
jax.config.update('jax_num_cpu_devices', 3)  # Raises once a back end has started.
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "[]\n"), done.stderr
