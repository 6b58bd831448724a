"""Helpers, plans, data sets and other things that training scripts call. The rules of cases.py hold here too.

Each case runs in an empty folder.
"""

import functools
from pathlib import Path

import numpy as np

from caffe2.proto import caffe2_pb2
from caffe2.python import brew, cnn, core, model_helper, optimizer, workspace
from caffe2.python.predictor import mobile_exporter, predictor_exporter

from .cases import array, fetch, ints, listing, values

NUMBERS, STRUCTURES = {}, {}


def numbers(function):
    NUMBERS[function.__name__] = function
    return function


def structure(function):
    STRUCTURES[function.__name__] = function
    return function


def described(model, results):
    lists = results, model.params, model.weights, model.biases
    return [listing(model.param_init_net), listing(model.net), [list(map(str, blobs)) for blobs in lists]]


@structure
def helpers():
    model = model_helper.ModelHelper(name="helpers")
    with core.NameScope("outer"):
        results = [
            brew.transpose(model, "x", "a", axes=[1, 0]),
            brew.transpose(model, "x", "b", use_cudnn=False),
            *brew.layer_norm(model, "x", "c", 3),
            *brew.layer_norm(model, "x", "d", [3, 2], 2, 0.5, 2.0, 1.0),
            brew.batch_mat_mul(model, ["x", "y"], "e", trans_b=1),
            brew.batch_mat_mul(model, ["x", "y"], "f", enable_tensor_core=True),
            brew.mat_mul(model, ["x", "y"], "g"),
            brew.sub(model, ["x", "y"], "h"),
            brew.reduce_sum(model, "x", "i", axes=[0]),
            brew.prelu(model, "x", "k"),
            brew.prelu(model, "x", "l", 3, ("GaussianFill", {"std": 0.5})),
            brew.elementwise_linear(model, "x", "m", 3),
            *brew.db_input(model, ["image", "label"], 2, "first", "minidb"),
            *model.TensorProtosDBInput([], ["more", "labels"], batch_size=3, db="second", db_type="lmdb"),
            model.CreateDB("reader", db="third", db_type="minidb", num_shards=2),
        ]
    return described(model, results)


@structure
def cnn_methods():
    model = cnn.CNNModelHelper(name="methods")
    return described(model, [model.Transpose("x", "a", axes=[1, 0]), model.PRelu("x", "b", num_channels=2)])


@numbers
def helpers_train():
    model = model_helper.ModelHelper(name="chain")
    x = brew.prelu(model, brew.layer_norm(model, "x", "norm", 3)[0], "leaky", 3)
    x = brew.elementwise_linear(model, brew.sub(model, [x, "x"], "less"), "linear", 3)
    x = brew.mat_mul(model, [brew.transpose(model, x, "turned"), "x"], "product")
    model.AddGradientOperators([brew.reduce_sum(model, x, "loss", keepdims=0)])
    brew.add_weight_decay(model, 0.25)
    workspace.FeedBlob("x", values(4, 3))
    workspace.RunNetOnce(model.GetCompleteNet())
    return {str(param): fetch(gradient) for param, gradient in model.param_to_grad.items()}


@structure
def complete_net():
    model = model_helper.ModelHelper(name="joined")
    brew.fc(model, "x", "y", 2, 3)
    model.Proto().type = "dag"
    whole = model.GetCompleteNet()
    return [listing(whole), whole.Proto().type, list(whole.Proto().external_input), listing(model.param_init_net)]


def write_examples(mode, labels):
    db = core.C.create_db("minidb", "examples", mode)
    transaction = db.new_transaction()
    for label in labels:
        example = caffe2_pb2.TensorProtos()
        example.protos.add(dims=[2], data_type=caffe2_pb2.TensorProto.UINT8, byte_data=bytes([label, 200]))
        example.protos.add(data_type=caffe2_pb2.TensorProto.INT32, int32_data=[label])
        transaction.put(f"key{label}", example.SerializeToString())
    del transaction
    del db


@structure
def database_handles():
    found = []
    for mode, labels in ((core.C.Mode.write, [0, 1]), (core.C.Mode.write, [2]), (core.C.Mode.new, [3, 4])):
        write_examples(mode, labels)
        found.append(Path("examples").read_bytes().hex())
    db = core.C.create_db("minidb", "examples", core.C.Mode.read)
    cursor = db.new_cursor()
    for _ in range(2):
        while cursor.valid():
            found.append([cursor.key().hex(), cursor.value().hex()])
            cursor.next()
        cursor.seek_to_first()
    del cursor
    return found


@numbers
def batches_from_a_written_database():
    write_examples(core.C.Mode.new, range(3))
    model = model_helper.ModelHelper(name="reading")
    blobs = brew.db_input(model, ["image", "label"], 2, "examples", "minidb")
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net)
    workspace.RunNet(model.net, 2)
    return [fetch(blob) for blob in blobs]


def packed_tensor(kind):
    content = b"\x01\x00" if kind == "BOOL" else b"\x01\xc2\x80\x3c"
    tensor = caffe2_pb2.TensorProto(data_type=getattr(caffe2_pb2.TensorProto, kind), byte_data=content)
    tensor.dims.append(4 if kind.endswith("8") else 2)
    workspace.DeserializeBlob("x", caffe2_pb2.BlobProto(type="Tensor", tensor=tensor).SerializeToString())
    return fetch("x")


for _kind in ("BOOL", "UINT8", "INT8", "UINT16", "INT16", "FLOAT16"):
    STRUCTURES[f"byte_data_{_kind}"] = functools.partial(packed_tensor, _kind)


@structure
def serialized_blobs():
    found = []
    for value in (values(2, 2), ints(), np.array([b"a", b"\xff"], object), b"text"):
        workspace.FeedBlob("x", value)
        content = workspace.SerializeBlob("x")
        workspace.DeserializeBlob("y", content)
        proto = caffe2_pb2.BlobProto.FromString(content)
        if proto.HasField("tensor"):
            proto.tensor.ClearField("data_format")  # The original spells out the default.
        found.append([proto.SerializeToString().hex(), np.array_equal(workspace.FetchBlob("y"), value)])
    return found


@structure
def incomplete_load():
    workspace.FeedBlob("saved", ints(1))
    workspace.RunOperatorOnce(core.CreateOperator("Save", "saved", [], db="db", db_type="minidb"))
    workspace.ResetWorkspace(".")
    op = core.CreateOperator("Load", [], ["saved", "absent"], db="db", db_type="minidb", allow_incomplete=True)
    workspace.RunOperatorOnce(op)
    return [workspace.Blobs(), workspace.HasBlob("absent")]


@structure
def exported_bytes_and_strings():
    net = caffe2_pb2.NetDef()
    mobile_exporter.add_tensor(net, "bytes", np.array([[0, 255], [7, 0]], np.uint8).T)
    mobile_exporter.add_tensor(net, "strings", np.array([b"a", b"\xff"], object))
    workspace.RunNetOnce(net)
    return [listing(core.Net(net)), repr([each.tolist() for each in workspace.FetchBlobs(["bytes", "strings"])])]


@structure
def export_names():
    parts = "inputs", "outputs", "parameters", "global_init", "predict_init", "predict_net"
    metas = [predictor_exporter.PredictorExportMeta(core.Net("n"), [], ["x"], ["y"], name=name) for name in ("", "m")]
    return [getattr(meta, f"{part}_name")() for meta in metas for part in (*parts, "train_init_plan", "train_plan")]


@numbers
def injected_learning_rate():
    model = model_helper.ModelHelper(name="injected")
    y = brew.fc(model, "x", "y", 3, 2, ("ConstantFill", {"value": 0.5}))
    model.AddGradientOperators([model.AveragedLoss(y, "loss")])
    optimizer.build_sgd(model, 0.5, allow_lr_injection=True)
    workspace.FeedBlob("x", values(2, 3))
    workspace.RunNetOnce(model.param_init_net)
    found = []
    for factor in (0, 0.25, 1):
        found.append(array(optimizer.get_lr_injection()))
        with core.DeviceScope(core.DeviceOption(caffe2_pb2.CPU)):
            optimizer.set_lr_injection(factor)
        workspace.RunNetOnce(model.net)
        found.append(fetch("y_w"))
    return found


def noting(name, log):
    net = core.Net(name)
    net.Python(lambda inputs, outputs: log.append(name))([], [])
    return net


@structure
def plan_order():
    log = []
    a, b, c = (noting(name, log) for name in "abc")
    plan = core.Plan("training")
    plan.AddStep(core.ExecutionStep("start", a))
    inner = core.ExecutionStep("inner", [b, c], 2)
    plan.AddStep(core.execution_step("outer", [inner, a], num_iter=2))
    plan.AddStep(core.execution_step("never", c, num_iter=0))
    done = [workspace.RunPlan(plan), workspace.RunPlan(core.execution_step("alone", [c, b]))]
    return ["".join(log), done, len(plan.Nets()), len(plan.Steps()), len(plan.Proto().network)]


@structure
def plan_that_stops():
    log, test = [], core.Net("test")
    test.Python(lambda inputs, outputs: outputs[0].feed(np.array(len(log) > 4)))([], "stop")
    nets = [noting("a", log), test, noting("b", log)]
    workspace.RunPlan(core.execution_step("loop", nets, should_stop_blob=core.BlobReference("stop")))
    return "".join(log)


@structure
def benchmark():
    log = []
    net = noting("timed", log)
    net.ConstantFill([], "x")
    workspace.CreateNet(net)
    return [[len(workspace.BenchmarkNet(net.Name(), 2, 3, each)), len(log)] for each in (False, True)]
