"""ONNX files as they are stored: their weights, their interface, and damage to them."""

import contextlib
import os
import random

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import nnkiln
from nnkiln.ir.parsing import from_text
from nnkiln.ir.printing import to_text
from support.onnx_models import Stored, matches, one_node, ours
from support.onnx_text import parsed

X, W = np.random.default_rng(0).standard_normal((2, 4, 3), np.float32)
ROUNDS = int(os.environ.get("NNKILN_TEST_ROUNDS", "1"))


def addition():
    return one_node("Add", X, Stored(W))[0]


def stored_outside(path, location, **fields):
    built = addition()
    weight = built.graph.initializer[0]
    weight.ClearField("raw_data")
    weight.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, **fields}.items():
        weight.external_data.add(key=key, value=str(value))
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(built.SerializeToString())
    return path


def assert_adds(source):
    np.testing.assert_array_equal(nnkiln.compile(source, target="reference")(X), X + W)


def test_external_data_as_onnx_saves_it(tmp_path):
    onnx.save(addition(), tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    assert len(list(tmp_path.iterdir())) == 2
    assert_adds(tmp_path / "m.onnx")
    with pytest.raises(nnkiln.FormatError, match="load the model by its path"):
        nnkiln.load((tmp_path / "m.onnx").read_bytes())


@pytest.mark.parametrize("location", ["data/w.bin", "data\\w.bin", "./data/w.bin"])
def test_external_data_at_an_offset_in_a_subfolder(tmp_path, location):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "w.bin").write_bytes(b"abc" + W.tobytes() + b"more")
    assert_adds(stored_outside(tmp_path / "m.onnx", location, offset=3))


@pytest.mark.parametrize(
    "location",
    ["../w.bin", "..\\w.bin", "{}/w.bin", "{}/model/w.bin", "C:w.bin", "link", "up/w.bin"],
)
def test_external_data_outside_the_folder(tmp_path, location):
    path = stored_outside(tmp_path / "model" / "m.onnx", location.format(tmp_path))
    for folder in (tmp_path, path.parent):
        (folder / "w.bin").write_bytes(W.tobytes())
    (path.parent / "link").symlink_to(tmp_path / "w.bin")
    (path.parent / "up").symlink_to(tmp_path)
    with pytest.raises(nnkiln.FormatError, match="outside the model's folder"):
        nnkiln.load(path)


@pytest.mark.parametrize(
    ("location", "fields", "message"),
    [
        ("other.bin", {}, "not beside the model"),
        ("", {}, "not beside the model"),
        ("w\0", {}, "cannot be read"),
        ("w.bin", {"offset": 1}, "48 bytes at 1, but 'w.bin' has 48"),
        ("w.bin", {"offset": -4}, "48 bytes at -4"),
        ("w.bin", {"length": 8}, "takes 48 bytes, but it has 8"),
        ("w.bin", {"length": "many"}, "cannot be read"),
    ],
)
def test_external_data_that_is_not_there(tmp_path, location, fields, message):
    (tmp_path / "w.bin").write_bytes(W.tobytes())
    with pytest.raises(nnkiln.FormatError, match=message):
        nnkiln.load(stored_outside(tmp_path / "m.onnx", location, **fields))


@pytest.mark.parametrize("is_cache", [True, False])
def test_a_model_that_is_a_link(tmp_path, is_cache):
    """In the Hugging Face cache both files are links, to blobs that are named by their hashes."""
    blob, snapshot = stored_outside(tmp_path / "blobs" / "12ab", "w.bin"), tmp_path / "snapshot"
    snapshot.mkdir()
    (snapshot / "m.onnx").symlink_to(blob)
    blob.with_name("34cd" if is_cache else "w.bin").write_bytes(W.tobytes())
    if is_cache:
        (snapshot / "w.bin").symlink_to("../blobs/34cd")
    assert_adds(snapshot / "m.onnx")


def with_sparse_weight(indices):
    built = addition()
    values = numpy_helper.from_array(np.float32([5, 7]), built.graph.initializer.pop().name)
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), (4, 3))
    built.graph.sparse_initializer.append(sparse)
    return built


@pytest.mark.parametrize("indices", [[1, 9], [[0, 1], [3, 0]]])
def test_sparse_initializers(indices):
    matches(with_sparse_weight(indices), {"x0": X})


@pytest.mark.parametrize(
    "indices", [[1, 12], [-1, 2], [1], [[0, 3], [1, 1]], [0.0, 1.0], [[1], [2]]]
)
def test_sparse_indices_that_do_not_fit(indices):
    with pytest.raises(nnkiln.FormatError, match="indices of a sparse tensor"):
        nnkiln.load(with_sparse_weight(indices).SerializeToString())


@pytest.mark.parametrize(
    "dtype",
    ["float16", "float32", "float64", "int8", "uint16", "int64", "uint32", "uint64", "bool"],
)
def test_weights_in_typed_fields(dtype):
    weight = (W * 100).astype(np.int64).astype(dtype)
    built, _ = one_node("Identity", Stored(weight))
    code = helper.np_dtype_to_tensor_dtype(weight.dtype)
    built.graph.initializer[0].CopyFrom(helper.make_tensor("x0", code, W.shape, weight.ravel()))
    assert not built.graph.initializer[0].raw_data
    np.testing.assert_array_equal(ours(built, {})[0], weight, strict=True)


def test_old_files_list_weights_as_inputs_and_give_no_attribute_types():
    built, inputs = one_node("Gemm", X, Stored(W), Stored(W[0, :1]), transB=1, alpha=2.0, opset=7)
    built.ir_version = 3
    built.graph.input.extend(
        helper.make_tensor_value_info(w.name, w.data_type, w.dims) for w in built.graph.initializer
    )
    for attribute in built.graph.node[0].attribute:
        attribute.ClearField("type")
    np.testing.assert_allclose(ours(built, inputs)[0], 2 * X @ W.T + W[0, 0], 1e-5)


def test_opsets_out_of_range():
    built = addition()
    built.opset_import[0].version = 30
    with pytest.raises(nnkiln.UnsupportedError, match="opset 30"):
        nnkiln.load(built.SerializeToString())
    built.ClearField("opset_import")
    built.ir_version = 2
    with pytest.raises(nnkiln.UnsupportedError, match="Add of opset 1, which is older than 7"):
        nnkiln.compile(built.SerializeToString())


def test_an_input_without_a_rank_and_outputs_without_types():
    built = parsed("g (float[] x) => (float[] y, int64[] z) { y = Neg(x) z = Shape(x) }")
    built.graph.output[0].ClearField("type")
    built.graph.output[1].type.tensor_type.ClearField("elem_type")
    model = nnkiln.load(built.SerializeToString())
    assert [y.dtype.name for y in model.outputs] == ["float32", "int64"]
    run = nnkiln.compile(model)
    for x in (X, X[0], X[0, 0]):
        y, z = run(x)
        np.testing.assert_array_equal(y, -x)
        assert tuple(z) == x.shape


def test_an_input_without_a_type():
    built = addition()
    built.graph.input[0].ClearField("type")
    with pytest.raises(nnkiln.UnsupportedError, match="whose type the file does not declare"):
        nnkiln.compile(built.SerializeToString())


def test_fields_in_any_order():
    built = addition()
    built.producer_name = "test"
    built.metadata_props.add(key="k", value="v")
    parts = [
        onnx.ModelProto(**{field.name: value}).SerializeToString()
        for field, value in built.ListFields()
    ]
    for first in range(len(parts)):
        assert_adds(b"".join(parts[first:] + parts[:first]))


def test_a_file_that_is_cut_short():
    data = addition().SerializeToString()
    with pytest.raises(nnkiln.FormatError, match="damaged or cut short"):
        nnkiln.load(data[: len(data) // 2])


VARIED = [
    """g (float[4,3] x, int64 n) => (float[3] y, float[4,3] all, float[] z)
    <float[3] zero = {0, 0, 0}, int64[2] shape = {2, -1}> {
        y, all = Scan(zero, x) <num_scan_inputs = 1, scan_input_axes = [0],
                body = b (float[3] v, float[3] p) => (float[3] w, float[3] row) {
            w = Add(v, p)
            row = own.Leak <slope = 0.5> (w)
        }>
        c = Cast <to = 9> (n)
        z = If(c) <then_branch = t () => (float[] a) { a = Reshape(x, shape) },
                   else_branch = e () => (float[] b) { b = Softmax <axis = 0> (x) }>
    }
    <domain: "own", opset_import: ["": 21]>
    Leak <slope> (x) => (y) { y = LeakyRelu <alpha: float = @slope> (x) }""",
    """g (float[4,3] x, int64 n) => (float[] y, float[] z, float loss)
    <int64[4] labels = {0, 1, 2, 0}> {
        rows = SplitToSequence <axis = 0> (x)
        last, z = Loop(n, "", rows) <body = b (int64 i, bool go, seq(float[]) s)
                                           => (bool on, seq(float[]) rest, float[] row) {
            on = Identity(go)
            row = SequenceAt(s, i)
            rest = SequenceErase(s)
        }>
        y = ConcatFromSequence <axis = 1> (last)
        loss = NegativeLogLikelihoodLoss <reduction = "sum"> (x, labels)
    }""",
    """g (float[4,3] x, int64 n) => (float[] y, int64[] z)
    <int64[4] shape = {1, 1, 4, 3}, float[2,1,1,2] w = {1, 2, 3, 4}> {
        picture = Reshape(x, shape)
        features = Conv <pads = [0, 1, 0, 1], strides = [1, 1], group = 1> (picture, w)
        pooled = MaxPool <kernel_shape = [2, 2]> (features)
        turned = Transpose <perm = [0, 2, 3, 1]> (pooled)
        one = Constant <value = float[2,1] {1, 2}> ()
        y = MatMul(turned, one)
        picked = Gather <axis = 1> (turned, n)
        z = ArgMax <axis = -1> (picked)
    }""",
]


@pytest.mark.parametrize("text", VARIED, ids=["scan", "sequences", "convolution"])
def test_the_text_form_reads_back(text):
    printed = to_text(nnkiln.load(parsed(text).SerializeToString()).graph)
    assert to_text(from_text(printed)) == printed


def messages_in(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for each in value if field.is_repeated else [value]:
                yield from messages_in(each)


def with_a_field_changed(built, rng):
    """To a value from elsewhere in the model, or to a number at some edge."""
    changed = onnx.ModelProto.FromString(built.SerializeToString())
    fields = [(m, *field) for m in messages_in(changed) for field in m.ListFields()]
    message, field, value = rng.choice(fields)
    words = [x for _, f, x in fields if isinstance(x, str)]
    words += [name for node in changed.graph.node for name in node.output]
    new = rng.choice([*words, ""] if field.type == field.TYPE_STRING else [-9, -1, 0, 1, 2, 7, 99])
    if field.is_repeated:
        at = rng.randrange(len(value))
        old = value.pop(at)
        for _ in range(rng.randrange(3)):
            value.insert(at, old if field.message_type or rng.random() < 0.3 else new)
    elif field.message_type or field.enum_type or field.type == field.TYPE_BYTES:
        message.ClearField(field.name)
    else:
        setattr(message, field.name, new)
    return changed.SerializeToString()


def with_a_byte_changed(built, rng):
    data = bytearray(built.SerializeToString())
    data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
    return bytes(data)


@pytest.mark.parametrize("mutate", [with_a_field_changed, with_a_byte_changed])
@pytest.mark.parametrize("text", VARIED, ids=["scan", "sequences", "convolution"])
def test_only_errors_of_ours_come_from_damaged_files(text, mutate):
    built, rng, runs = parsed(text), random.Random(0), 0
    matches(built, {"x": X, "n": np.array(2)})
    for attempt in range(100 * ROUNDS):
        target = "reference" if attempt % 25 else "native"
        with contextlib.suppress(nnkiln.Error):
            nnkiln.compile(mutate(built, rng), target=target)(X, np.array(2))
            runs += 1
    assert 0 < runs < 100 * ROUNDS
