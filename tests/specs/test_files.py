import collections
import copy
import multiprocessing
import pickle
import tracemalloc
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np
import pytest
from flax import struct

from jaxagents import specs
from jaxagents.specs import BoundedArraySpec, BoundedTensorSpec, TensorSpec, tensor_spec

any_pb2 = pytest.importorskip("google.protobuf.any_pb2")
text_format = pytest.importorskip("google.protobuf.text_format")

Move = collections.namedtuple("Move", "push gear")
Box = collections.namedtuple("Box", "k")
NEST = {
    "move": Move(
        BoundedTensorSpec((2,), np.float32, [1, -2], np.inf, "push é"),
        BoundedTensorSpec((), np.float16, -2, 1),
    ),
    "scan": [TensorSpec((None, 0), np.uint8), ()],
}
# 1 and -2 are 3f800000 and c0000000 as float32, and 3c00 and c000 as float16.
TEXT = r"""
dict_value {
  fields { key: "move" value { named_tuple_value {
    name: "Move"
    values { key: "push" value { bounded_tensor_spec_value {
      name: "push é" shape { dim { size: 2 } } dtype: DT_FLOAT
      minimum {
        dtype: DT_FLOAT tensor_shape { dim { size: 2 } } tensor_content: "\0\0\x80\x3f\0\0\0\xc0"
      }
      maximum { dtype: DT_FLOAT tensor_shape {} float_val: inf }
    } } }
    values { key: "gear" value { bounded_tensor_spec_value {
      shape {} dtype: DT_HALF
      minimum { dtype: DT_HALF tensor_shape {} half_val: 0xc000 }
      maximum { dtype: DT_HALF tensor_shape {} half_val: 0x3c00 }
    } } }
  } } }
  fields { key: "scan" value { list_value {
    values { tensor_spec_value { shape { dim { size: -1 } dim {} } dtype: DT_UINT8 } }
    values { tuple_value {} }
  } } }
}
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.pbtxt"


def bounded(minimum, dims="dim { size: 3 }", maximum="int_val: 9"):
    return f"""bounded_tensor_spec_value {{ shape {{ {dims} }} dtype: DT_INT8
        minimum {{ dtype: DT_INT8 {minimum} }} maximum {{ dtype: DT_INT8 {maximum} }} }}"""


def nested(depth):
    return 'dict_value { fields { key: "k" value { ' * depth + "tuple_value {}" + " } } }" * depth


@pytest.mark.parametrize(
    "saved", [TEXT, TEXT.replace("\n", "\r\n"), "\ufeff" + TEXT], ids=["plain", "crlf", "bom"]
)
def test_reading(path, saved):
    path.write_bytes(saved.encode())
    assert tensor_spec.from_pbtxt_file(path) == NEST


def test_writing_gives_that_message(tmp_path):
    path = tmp_path / "new" / "folder" / "specs.pbtxt"
    tensor_spec.to_pbtxt_file(str(path), NEST)
    message = type(tensor_spec.to_proto(()))
    expected = text_format.Parse(TEXT, message())
    assert path.read_text("utf-8") == text_format.MessageToString(expected)


def test_any_key_survives_a_file(path):
    nest = {key: [None, {}] for key in ("z", 'a "b"\n\\', "é", "")}
    tensor_spec.to_pbtxt_file(path, nest)
    assert tensor_spec.from_pbtxt_file(path) == nest


def test_a_nest_that_was_read_can_be_copied_and_sent_to_another_process(path):
    empty = collections.namedtuple("Empty", "")
    other_move = collections.namedtuple("Move", "größe")
    nest = [NEST, other_move(empty())]
    tensor_spec.to_pbtxt_file(path, nest)
    spec = tensor_spec.from_pbtxt_file(path)
    structure = jax.tree.structure(spec)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        # The worker meets these classes first in a pickle, and only then in the file.
        returned = pool.submit(copy.deepcopy, spec).result()
        assert pool.submit(jax.tree.structure, spec).result() == structure
        read_there = pool.submit(tensor_spec.from_pbtxt_file, path).result()
    for found in pickle.loads(pickle.dumps(spec)), copy.deepcopy(spec), returned, read_there:
        assert repr(found) == repr(nest) and jax.tree.structure(found) == structure


def test_a_class_that_could_not_be_read_back_is_refused():
    @struct.dataclass
    class Sensors:
        _hidden: TensorSpec

    with pytest.raises(ValueError, match=r"spec\[0\].*underscore.*_hidden"):
        tensor_spec.to_proto([Sensors(TensorSpec(()))])


def test_a_nest_that_was_read_checks_the_users_own_classes(path):
    @struct.dataclass
    class Sensors:
        move: Move
        spare: None = None

    tensor_spec.to_pbtxt_file(path, Sensors(NEST["move"]))
    spec = tensor_spec.from_pbtxt_file(path)
    assert spec == (NEST["move"], None)
    assert jax.tree.structure(spec) == jax.tree.structure(tensor_spec.from_pbtxt_file(path))
    specs.validate(spec, Sensors(Move([1, 0], 0.5)))


@pytest.mark.parametrize(
    "dtype",
    [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
    + ["bool", "float16", "bfloat16", "float32", "float64"],
)
def test_any_bounds_survive_a_file(path, dtype):
    rng = np.random.default_rng(0)
    low, high = np.sort(specs.array_spec.sample_spec_nest(TensorSpec((2, 9), dtype), rng), axis=0)
    nest = [BoundedArraySpec((None, 9), dtype, low, high), BoundedArraySpec((), dtype)]
    nest += [BoundedArraySpec((1,), dtype, [a], b) for a, b in zip(low, high, strict=True)]
    tensor_spec.to_pbtxt_file(path, nest)
    found = tensor_spec.from_pbtxt_file(path)
    assert jax.tree.structure(found) == jax.tree.structure(specs.from_spec(nest))


def test_the_wire_format_and_any():
    # Field 33 holds a spec: name (1) "x", shape (2) with one dim (2) of size (1) 5, dtype (3) 9.
    wire = bytes.fromhex("8a020b 0a0178 1204 1202 0805 1809")
    spec = TensorSpec((5,), np.int64, "x")
    assert tensor_spec.to_proto(spec).SerializeToString() == wire
    url = "type.googleapis.com/tensorflow.StructuredValue"
    assert tensor_spec.from_packed_proto(any_pb2.Any(type_url=url, value=wire)) == spec
    for bad in any_pb2.Any(), any_pb2.Any(type_url=url, value=wire[:-1]):
        with pytest.raises(ValueError, match="StructuredValue"):
            tensor_spec.from_packed_proto(bad)
    with pytest.raises(TypeError, match="from_packed_proto"):
        tensor_spec.from_proto(any_pb2.Any())


def test_the_names_stay_free_for_tensorflow():
    from google.protobuf import descriptor_pool

    ours = tensor_spec.to_proto(()).DESCRIPTOR
    assert ours.full_name == "tensorflow.StructuredValue"
    assert ours.file.pool is not descriptor_pool.Default()


def test_short_lists_of_values_repeat_the_last(path):
    shape = "tensor_shape { dim { size: 3 } }"
    for listed, expected in ("int_val: 1 int_val: 2", [1, 2, 2]), ("", [0, 0, 0]):
        path.write_text(bounded(f"{shape} {listed}"))
        assert tensor_spec.from_pbtxt_file(path).minimum.tolist() == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "an empty value"),
        ("# only a comment", "an empty value"),
        (TEXT[:-9], 'Expected "}"'),
        ('{"shape": [3]}', "1:1"),
        ("type_spec_value {}", "type_spec_value"),
        ("list_value { values {} }", r"spec\[0\].*empty"),
        ("tensor_spec_value { dtype: DT_STRING }", "DT_STRING"),
        ("tensor_spec_value { shape {} }", "DT_INVALID"),
        ("tensor_spec_value { dtype: DT_BOOL shape { unknown_rank: true } }", "rank must be known"),
        ("tensor_spec_value { dtype: DT_BOOL shape { dim { size: -2 } } }", "found -2"),
        ("bounded_tensor_spec_value { dtype: DT_BOOL }", "minimum: expected a bound"),
        ('named_tuple_value { name: "no name" }', "identifiers"),
        (bounded("int_val: 300"), "found 300"),
        (bounded("int_val: 10"), "min has values greater than max"),
        (bounded("float_val: 3"), "found float_val"),
        (bounded("int_val: 1 int_val: 2"), "at most 1 values"),
        (bounded('tensor_content: "ab"'), "1 bytes, found 2"),
        (bounded("tensor_shape { dim { size: 2 } }"), "not compatible"),
        (bounded("tensor_shape { dim { size: -1 } }"), "known shape"),
        (nested(101), "at most 100 deep"),
        (nested(5000), "at most 100 deep"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_files_are_named_with_the_cause(path, text, cause):
    path.write_text(text, "utf-8")
    with pytest.raises(ValueError, match=rf"saved\.pbtxt.*{cause}"):
        tensor_spec.from_pbtxt_file(path)


def test_missing_binary_and_huge_files(path):
    with pytest.raises(FileNotFoundError, match=r"saved\.pbtxt"):
        tensor_spec.from_pbtxt_file(path)
    path.write_text(TEXT, "utf-16")
    with pytest.raises(ValueError, match=r"saved\.pbtxt.*UTF-8"):
        tensor_spec.from_pbtxt_file(path)
    with path.open("wb") as file:
        file.truncate(64 * 2**20 + 1)
    with pytest.raises(ValueError, match=r"saved\.pbtxt.*64 MiB"):
        tensor_spec.from_pbtxt_file(path)


@pytest.mark.parametrize(
    ("wrap", "before", "after"),
    [
        (lambda x: {"k": x}, 'dict_value { fields { key: "k" value { ', " } } }"),
        (lambda x: [x], "list_value { values { ", " } }"),
        (lambda x: (x,), "tuple_value { values { ", " } }"),
        (Box, 'named_tuple_value { name: "Box" values { key: "k" value { ', " } } }"),
    ],
    ids=["dict", "list", "tuple", "named_tuple"],
)
def test_nests_are_written_30_deep_and_read_100_deep(path, wrap, before, after):
    nests = [NEST["move"].push]
    for _ in range(100):
        nests.append(wrap(nests[-1]))
    tensor_spec.to_pbtxt_file(path, nests[30])
    message, packed = tensor_spec.to_proto(nests[30]), any_pb2.Any()
    packed.Pack(message)
    assert tensor_spec.from_pbtxt_file(path) == nests[30]
    assert tensor_spec.from_proto(message) == nests[30]
    assert pickle.loads(pickle.dumps(tensor_spec.from_packed_proto(packed))) == nests[30]
    with pytest.raises(ValueError, match="at most 30 deep"):
        tensor_spec.to_pbtxt_file(path, nests[31])

    text = before * 100 + text_format.MessageToString(tensor_spec.to_proto(nests[0])) + after * 100
    path.write_text(text, "utf-8")
    assert tensor_spec.from_pbtxt_file(path) == nests[100]
    packed.Pack(text_format.Parse(text, type(message)()))
    with pytest.raises(ValueError, match="more than 30 deep"):
        tensor_spec.from_packed_proto(packed)


def test_a_named_tuple_pickled_in_format_2_opens():
    saved = b"cjaxagents.specs.files.named_tuples\nMove(push, gear)\n."
    assert pickle.loads(saved) is type(tensor_spec.from_proto(tensor_spec.to_proto(NEST))["move"])


def test_damage_inside_a_packed_nest_is_named():
    packed = any_pb2.Any()
    packed.Pack(tensor_spec.to_proto([TensorSpec((5,), np.int64)]))
    packed.value = packed.value[:-1] + b"\x80"  # The dtype becomes a number that never ends.
    with pytest.raises(ValueError, match="damaged bytes"):
        tensor_spec.from_packed_proto(packed)


def test_declared_sizes_allocate_nothing(path):
    big, one = "dim { size: 100000 } ", "dim { size: 1 } "
    tracemalloc.start()
    try:
        path.write_text(bounded(f"tensor_shape {{ {big * 2} }} int_val: 1", big * 2))
        with pytest.raises(ValueError, match=r"saved\.pbtxt.*minimum.*64 MiB"):
            tensor_spec.from_pbtxt_file(path)
        column, row = (f"tensor_shape {{ {dims} }}" for dims in (big + one, one + big))
        path.write_text(bounded(column, big * 2, row))
        assert tensor_spec.from_pbtxt_file(path).shape == (100_000, 100_000)
        assert tracemalloc.get_traced_memory()[1] < 16 * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("nest", "error", "message"),
    [
        ({"a": {1: TensorSpec(())}}, TypeError, r"spec\['a'\]: expected string keys"),
        ([TensorSpec(()), 3], ValueError, r"spec\[1\].*found int"),
        ([TensorSpec((), "int4")], TypeError, r"spec\[0\].*int4"),
    ],
)
def test_a_refused_nest_leaves_the_old_file_whole(path, nest, error, message):
    tensor_spec.to_pbtxt_file(path, NEST)
    with pytest.raises(error, match=message):
        tensor_spec.to_pbtxt_file(path, nest)
    assert tensor_spec.from_pbtxt_file(path) == NEST


def test_a_write_that_fails_midway_leaves_the_old_file_whole(path):
    resource = pytest.importorskip("resource")
    tensor_spec.to_pbtxt_file(path, NEST)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))  # As if the disk filled up.
    try:
        with pytest.raises(OSError, match="too large"):
            tensor_spec.to_pbtxt_file(path, [TensorSpec(())] * 50)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert tensor_spec.from_pbtxt_file(path) == NEST and list(path.parent.iterdir()) == [path]
