"""Whatever can be fed comes back, and whatever is saved can be loaded."""

import math
import os

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from c2dropout import core, workspace
from c2dropout.files import minidb
from c2dropout.predictor import mobile_exporter, predictor_exporter
from c2dropout.proto import caffe2_pb2
from tests.files.support import RECORDED, cases, load, run, save

MOST_AXES = 32 if np.__version__.startswith("1.") else 64
SHAPES = arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3)
DTYPES = st.sampled_from([np.dtype(code).newbyteorder(order) for code in "?bBhHiIlLqQpPefd" for order in "<>"])


def as_a_field(array):
    table = np.zeros(array.shape, [("before", "u1"), ("field", array.dtype), ("after", "u2")])
    table["field"] = array
    return table["field"]


def as_a_first_field(array):
    table = np.zeros(array.shape, [("field", array.dtype), ("after", "u1")])
    table["field"] = array
    return table["field"]


VIEWS = [
    as_a_field,
    as_a_first_field,
    np.flip,
    np.transpose,
    np.ma.array,
    lambda array: np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape),
    lambda array: np.broadcast_to(array, (2, *array.shape)),
    lambda array: array[None][:0],
    lambda array: array[(slice(None, None, -2),) * array.ndim],
    lambda array: array[(slice(1),) * array.ndim],
]


@settings(max_examples=500)
@given(arrays.arrays(DTYPES, SHAPES), st.lists(st.sampled_from(VIEWS), max_size=3))
def test_any_view_of_any_numbers_can_be_fed(array, views):
    for view in views:
        array = view(np.asarray(array))
    workspace.FeedBlob("x", array)
    expected = np.asarray(array).astype(f"{array.dtype.kind}{array.itemsize}")
    np.testing.assert_array_equal(workspace.FetchBlob("x"), expected, strict=True)


@pytest.mark.parametrize("dtype", ["S2", "<U1", ">U1", "O", *(["T"] if MOST_AXES == 64 else [])])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 1), (1,) * MOST_AXES])
def test_any_array_of_strings_can_be_fed(dtype, shape):
    workspace.FeedBlob("x", np.full(shape, "é".encode() if dtype == "S2" else "é", dtype))
    fetched = workspace.FetchBlob("x")
    assert (fetched.shape, fetched.ravel().tolist()) == (shape, ["é".encode()] * math.prod(shape))


@pytest.mark.parametrize("dtype", ["c8", "M8[s]", "u1,u1"])
def test_other_arrays_are_refused_with_the_cure(dtype):
    with pytest.raises(TypeError, match="astype"):
        workspace.FeedBlob("x", np.zeros(1, dtype))


ODD_SHAPES = [(1,) * 33, (1,) * 64, (1,) * 65, (0, 2**59), (0, 2**61), (2**31, 0, 2**31)]
TORCH_DTYPES = [torch.bool, torch.half, torch.bfloat16, torch.float, torch.double, torch.cfloat, torch.float8_e5m2]
TORCH_DTYPES += [getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]


@st.composite
def tensors(draw):
    shape, dtype = draw(SHAPES | st.sampled_from(ODD_SHAPES)), draw(st.sampled_from(TORCH_DTYPES))
    count = math.prod(shape) * dtype.itemsize
    if not count:
        return torch.empty(shape, dtype=dtype)
    content = draw(st.lists(st.integers(0, 1 if dtype is torch.bool else 255), min_size=count, max_size=count))
    tensor = torch.tensor(content, dtype=torch.uint8).view(dtype).view(shape)
    return tensor.mT if tensor.dim() == 3 else tensor


VALUES = tensors() | st.binary() | arrays.arrays(object, SHAPES, elements=st.binary(max_size=3))
NAMES = st.text("a/#%0 é\0\n", max_size=4)


def feed(name, value):
    (workspace.feed_tensor if isinstance(value, torch.Tensor) else workspace.FeedBlob)(name, value)


def assert_holds(name, value):
    found = workspace.fetch_tensor(name) if isinstance(value, torch.Tensor) else workspace.FetchBlob(name)
    if isinstance(value, bytes):
        assert found == value
    else:
        assert (found.dtype, found.shape) == (value.dtype, value.shape)
        assert repr(found.reshape(-1).tolist()) == repr(value.reshape(-1).tolist())  # NaN equals NaN, and -0 is not 0.


def fits_a_file(value):
    if not isinstance(value, torch.Tensor):
        return True
    known = value.dtype not in (torch.cfloat, torch.float8_e5m2)
    return known and value.dim() <= MOST_AXES and math.prod(filter(None, value.shape)) < 2**60


@settings(max_examples=150)
@given(st.dictionaries(NAMES, VALUES, min_size=1, max_size=2), st.sampled_from([-1, 0, 1, 2, 2**62]))
@example({"deep": torch.ones((1,) * 33), "wide": torch.empty(0, 2**61, dtype=torch.int8)}, -1)
def test_save_writes_what_load_reads_or_nothing(blobs, chunk_size):
    workspace.ResetWorkspace()
    minidb.write("db", old := [(b"key", b"value")])
    for number, value in enumerate(blobs.values()):
        feed(f"in{number}", value)
    try:
        save(workspace.Blobs(), blob_name_overrides=list(blobs), chunk_size=chunk_size)
    except core.OperatorError as error:
        assert not all(name and "#%" not in name and fits_a_file(value) for name, value in blobs.items())
        assert "cannot be saved" in str(error) or "a saved name" in str(error)
        assert (os.listdir(), list(minidb.read("db"))) == (["db"], old)
        return
    workspace.ResetWorkspace()
    load([], load_all=True)
    assert workspace.Blobs() == list(blobs)
    for name, value in blobs.items():
        assert_holds(name, value)


@settings(max_examples=200)
@given(NAMES.filter(bool), VALUES)
def test_what_is_serialized_is_deserialized(name, value):
    feed(name, value)
    try:
        content = workspace.SerializeBlob(name)
    except (TypeError, ValueError) as error:
        assert not fits_a_file(value)
        assert "cannot be saved" in str(error)
    else:
        workspace.DeserializeBlob("back", content)
        assert_holds("back", value)


def through_an_init_net(net):
    init_net, _ = mobile_exporter.Export(workspace, net, ["w"])
    return lambda: workspace.RunNetOnce(init_net.SerializeToString())


def through_a_database(net):
    meta = predictor_exporter.PredictorExportMeta(net, ["w"], ["x"], ["y"], shapes={"x": [1], "y": [1]})
    predictor_exporter.save_to_db("minidb", "db", meta)
    return lambda: predictor_exporter.prepare_prediction_net("db", "minidb")


@pytest.mark.parametrize("export", [through_an_init_net, through_a_database])
@settings(max_examples=150)
@given(value=VALUES)
@example(value=torch.ones(2))
def test_what_is_exported_is_read(export, value):
    workspace.ResetWorkspace()
    feed("w", value)
    (net := core.Net("predict")).Copy("x", "y")
    try:
        read = export(net)
    except (TypeError, ValueError, RuntimeError):
        assert not (fits_a_file(value) and getattr(value, "dtype", None) is torch.float32)
        return
    if export is through_an_init_net and getattr(value, "dtype", None) is torch.bfloat16:
        value = value.float()
    workspace.ResetWorkspace()
    read()
    assert_holds("w", value)


def test_the_originals_counter_and_untyped_tensors_load(device):
    load([], RECORDED / "unusual.minidb", load_all=True)
    expected = {"counter": np.int64([2**40 + 7]), "int32": cases.BLOBS["int32"]}
    expected |= {"untyped": np.zeros(0, np.float32), "untyped_rows": np.zeros((0, 3), np.float32)}
    assert set(workspace.Blobs()) == set(expected)
    for name, value in expected.items():
        np.testing.assert_array_equal(workspace.FetchBlob(name), value, strict=True)
    save("counter")
    assert dict(minidb.read("db")).items() < dict(minidb.read(str(RECORDED / "unusual.minidb"))).items()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"type": "Tensor", "tensor": {"dims": [2], "data_type": "UNDEFINED"}}, "UNDEFINED, is not supported"),
        ({"type": "std::unique_ptr<Counter<int64_t>>"}, "a counter with 0 counts"),
    ],
)
def test_a_counter_or_an_untyped_tensor_that_lacks_its_data(fields, message):
    with pytest.raises(ValueError, match=message):
        workspace.DeserializeBlob("x", caffe2_pb2.BlobProto(**fields).SerializeToString())


def test_a_queue_is_refused():
    run("CreateBlobsQueue", [], "queue")
    with pytest.raises(core.OperatorError, match=r'blob "queue" holds a .* cannot be saved'):
        save("queue")
    assert os.listdir() == []
