"""What the files in files/ hold, and how both sides read them."""

import numpy as np

from caffe2.python import brew, core, model_helper, workspace

DTYPES = ("float16", "float32", "float64", "bool", "uint8", "int8", "uint16", "int16", "int32", "int64")
BLOBS = {
    **{dtype: np.array([[0, 1, -2], [100, -128, 127]]).astype(dtype) for dtype in DTYPES},
    "extremes": np.array([np.nan, np.inf, -0.0, 1e-45], np.float32),
    "scalar": np.array(2**62 + 1),
    "empty": np.zeros((0, 3), np.float32),
    "strings": np.array([[b"a", b""], [b"\xff\x00", b"d"]], object),
    "string": b"\x00text",
}
X = np.array([[1, 2, 3], [-1, 0, 4]], np.float32)
READS = {"single": ({}, 0), "batch": ({}, 3), "shard": ({"num_shards": 2, "shard_id": 1}, 3)}


def batches(path, name, db_type="minidb"):
    """The first three batches of a data set, as lists."""
    arguments, batch_size = READS[name]
    workspace.RunOperatorOnce(core.CreateOperator("CreateDB", [], "db", db=str(path), db_type=db_type, **arguments))
    net = core.Net("input")
    net.TensorProtosDBInput("db", ["image", "label"], batch_size=batch_size)
    workspace.CreateNet(net)
    found = []
    for _ in range(3):
        workspace.RunNet(net)
        found.append([[array.dtype.name, array.tolist()] for array in workspace.FetchBlobs(["image", "label"])])
    return found


def model():
    m = model_helper.ModelHelper(name="exported")
    hidden = brew.dropout(m, brew.fc(m, "data", "fc", 3, 2), "dropped", is_test=1)
    brew.softmax(m, hidden, "y")
    workspace.FeedBlob("fc_w", np.arange(6, dtype=np.float32).reshape(2, 3) / 8)
    workspace.FeedBlob("fc_b", np.array([1, -1], np.float32))
    return m
