import jax
import numpy as np
import pytest

from jaxagents import specs
from jaxagents.specs import BoundedArraySpec, BoundedTensorSpec, TensorSpec

SMALL = BoundedTensorSpec((2,), np.int8, 0, 10)
THREE = BoundedTensorSpec((), np.int32, 0, 2)
UNIT = BoundedTensorSpec((), np.float32, 0, 1)


@pytest.mark.parametrize(
    ("spec", "values", "verdict"),
    [
        (SMALL, [300, 0], False),
        (SMALL, [256, 0], False),  # It would wrap to 0.
        (SMALL, np.array([300, 0]), False),
        (SMALL, [10, 0], True),
        (SMALL, np.zeros((4, 3, 2), np.int8), True),
        (SMALL, np.zeros((0, 2), np.int8), True),
        (SMALL, np.zeros(2, np.int16), False),
        (SMALL, np.zeros((2, 3), np.int8), False),
        (SMALL, [[1, 2], [3]], False),
        (SMALL, None, False),
        (THREE, 1.5, False),
        (THREE, 2, True),
        (UNIT, np.nan, False),
        (UNIT, np.float32(np.nan), False),
        (UNIT, 1, True),
        (BoundedTensorSpec((), np.float32, 0, 0.1), 0.1, True),
        (TensorSpec((None,)), np.array([np.nan, np.inf], np.float32), True),
        (TensorSpec((), np.uint8), -1, False),
        (TensorSpec((), np.float16), 1e6, False),
        (BoundedArraySpec((), np.int64), np.int64(5), True),
        (BoundedArraySpec((), np.float64), np.float64(np.inf), False),
        (BoundedTensorSpec((), np.float64, 0, np.inf), np.float64(np.inf), True),
        ({"a": UNIT, "b": None}, {"a": 0.5, "b": None}, True),
        ({"a": UNIT}, {"a": 0.5, "b": 0.5}, False),
        ({"a": UNIT}, 0.5, False),
        (UNIT, {"a": 0.5}, False),
        ([UNIT, UNIT], (0.5, 0.5), False),
        ([UNIT, UNIT], [np.zeros(2, np.float32), np.zeros(3, np.float32)], False),
    ],
)
def test_contains_and_validate_agree(spec, values, verdict, x64):
    assert specs.contains(spec, values).item() is verdict
    assert jax.jit(specs.contains)(spec, values).item() is verdict
    if verdict:
        specs.validate(spec, values)
    else:
        with pytest.raises(ValueError, match="don't fit the spec"):
            specs.validate(spec, values)


def test_host_values_are_judged_before_any_narrowing():
    assert not specs.contains(BoundedArraySpec((), np.int64, 0, 10), np.int64(2**40 + 5))
    assert not specs.contains(THREE, 2**70) and not specs.contains(THREE, "1")
    assert not specs.contains(UNIT, np.float64(0.5))
    top = BoundedArraySpec((2,), np.uint64, [0, 2**63 + 1], [0, 2**63 + 1])
    assert specs.contains(top, [0, 2**63 + 1]) and not specs.contains(top, [0, 2**63 + 2])


def test_validate_lists_every_fault():
    spec = {"fine": UNIT, "gone": UNIT, "high": SMALL, "kind": [THREE], "shape": SMALL}
    values = {
        "extra": 0,
        "fine": np.zeros(2, np.float32),
        "high": np.array([[0, 1], [11, 12]], np.int8),
        "kind": [np.zeros(2, np.float32)],
        "shape": np.zeros((2, 3), np.int8),
    }
    with pytest.raises(ValueError) as caught:
        specs.validate(spec, values)
    lines = sorted(line.strip() for line in str(caught.value).splitlines()[1:])
    starts = [
        "values['extra']: expected nothing",
        "values['gone']: expected BoundedTensorSpec",
        "values['high']: expected a value from 0 to 10, found 11 at [1, 0] (2 of 4",
        "values['kind'][0]: expected dtype int32, found float32",
        "values['shape']: expected shape (2,) after any batch axes, found (2, 3)",
    ]
    assert [line[: len(start)] for line, start in zip(lines, starts, strict=True)] == starts


def test_misuse_of_the_checks():
    with pytest.raises(TypeError, match=r"host only.*specs\.contains"):
        jax.jit(specs.validate)(UNIT, 0.5)
    with pytest.raises(TypeError, match="expected an ArraySpec or a TensorSpec"):
        specs.contains(np.zeros(2), SMALL)
