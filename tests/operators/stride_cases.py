"""Programs that, between them, run every operator. Those of tests/recorded come first, and the rest fill the gaps."""

import importlib
from functools import partial
from pathlib import Path

import numpy as np
import torch

from c2dropout import brew, compat, core, data_parallel_model, model_helper, optimizer, rnn_cell, workspace
from c2dropout.initializers import Initializer
from c2dropout.proto import caffe2_pb2
from tests.parallel.launching import Rank
from tests.support import option_for, run_operator

compat.install()
recorded = importlib.import_module("tests.recorded.all_cases")
values, ints = recorded.cases.values, recorded.cases.ints

_RNN = "lstm", "lstm_last_states", "own_step_net", "one_step"
CASES = {
    **{name: run for name, run in recorded.cases.CASES.items() if name.startswith("operator_")},
    **{f"update_{name}": run for name, run in recorded.optimizer_cases.CASES.items() if name.startswith("operator_")},
    **{f"layer_{name}": run for name, run in recorded.layer_cases.NUMBERS.items()},
    **{f"utility_{name}": run for name, run in recorded.utility_cases.NUMBERS.items()},
    **{
        f"{suite}_{name}": run
        for suite, module in recorded.PLAIN.items()
        for name, run in module.NUMBERS.items()
        if name.startswith("operator_")
    },
    **{f"rnn_{name}": partial(recorded.rnn_cases.numbers, name) for name in _RNN},
    **{name: recorded.utility_cases.STRUCTURES[name] for name in ("strings", "closed_queue", "printed_files")},
}


def case(function):
    CASES[function.__name__] = function


def run(*arguments, **options):
    workspace.RunOperatorOnce(core.CreateOperator(*arguments, **options))


def once(kind, *inputs, outputs=1, name="", **arguments):
    CASES[kind + name] = partial(run_operator, kind, inputs, outputs, **arguments)


def trained(kind, *inputs, outputs=("y",), name="", **arguments):
    """The loss squares each floating-point input, and each output that is named y or in capitals."""

    def program():
        net, names = core.Net("trained"), [f"in{position}" for position in range(len(inputs))]
        getattr(net, kind)(names, list(outputs), **arguments)
        targets = [net.Sqr(each) for each in outputs if each == "y" or each.isupper()]
        for blob, value in zip(names, inputs, strict=True):
            workspace.FeedBlob(blob, value)
            if value.dtype.kind == "f" and value.ndim:
                targets.append(net.Sqr(blob))
        net.AddGradientOperators(targets)
        workspace.RunNetOnce(net)

    CASES[kind + name] = program


X, IMAGES, RATE, HALF = values(3, 4), values(2, 3, 4, 4), values(1), np.array(0.5, np.float32)
STATISTICS = values(3), values(3, seed=1), values(3, seed=2), values(3, seed=3, low=0.2)
for _order, _images in (("NCHW", IMAGES), ("NHWC", values(2, 4, 4, 3)), ("NCHW", values(4, 3))):
    _name = f"_{_order}_{_images.ndim}d"
    trained("SpatialBN", _images, *STATISTICS, name=_name, is_test=1, order=_order)
trained("SoftmaxWithLoss", X, values(3, 4, low=0), values(3, low=0.1), outputs=("P", "LOSS"), label_prob=1)
trained("SigmoidCrossEntropyWithLogits", X, values(3, 4, low=0))
trained("LSTMUnit", values(1, 3, 2), values(1, 3, 2, seed=1), values(1, 3, 8), ints(2, 0, 1), ints(0), outputs="HC")
trained("FloatToHalf", X)
for _kind in ("Dropout", "AlphaDropout"):
    trained(_kind, IMAGES, HALF, outputs=("y", "mask"), is_test=0, random_seed=1)
    trained(_kind, IMAGES, outputs=("y", "mask"), name="_shared", axes=[2], is_test=0, random_seed=1)
trained("Dropout", IMAGES, outputs=("y", "mask"), name="_mt19937", is_test=0, random_seed=1, engine="MT19937")
for _activation in ("relu", "gelu"):
    _options = dict(activation=_activation, has_bias=1, has_residual=1, is_test=0, random_seed=1)
    trained("FusedDropout", X, values(4), values(3, 4, seed=1), outputs=("y", "mask"), name=_activation, **_options)
for _kind in ("StopGradient", "EnsureCPUOutput", "CopyFromCPUInput"):
    once(_kind, X)
for _kind in ("GaussianFill", "XavierFill", "MSRAFill"):
    once(_kind, X, random_seed=1)
for _kind, _values in (("Bool", [1, 0]), ("Double", [0.5, 2.0]), ("Int64", [3, 4])):
    once(f"GivenTensor{_kind}Fill", ints(2, 1), input_as_shape=1, values=_values)
once("ZeroGradient", X, outputs=0)
once("MomentumSGDUpdate", X, -X, RATE, 2 * X, outputs=["in0", "in1", "in3"], momentum=0.5)
once(
    "SparseMomentumSGDUpdate", X, values(5, 4), RATE, values(5, 4, seed=1), ints(4, 0, 2), outputs=["in0", "in1", "in3"]
)


@case
def lstm_with_state_dropout():
    model, rnn = model_helper.ModelHelper(name="rnn"), recorded.rnn_cases
    model.Proto().device_option.random_seed = 1
    cell = rnn_cell.DropoutCell(rnn.lstm("lstm"), state_dropout_ratio=0.5, is_test=False)
    model.AddGradientOperators([rnn.over_sequence(model, cell, rnn.STATES[:2])[0][0].Sqr()])
    rnn.initialize(model.param_init_net, model.params)
    workspace.RunNetOnce(model.net)


@case
def counters():
    workspace.FeedBlob("count", np.array([3]), option_for("cpu"))
    run("CreateMutex", [], "mutex")
    run("AtomicIter", ["mutex", "count"], "count")
    run("Iter", "count", "count")
    run("LearningRate", "count", "rate", base_lr=0.5, policy="exp", gamma=0.9)
    run("Free", "mutex", "mutex")


@case
def queues():
    workspace.FeedBlob("x", X)
    run("CreateBlobsQueue", [], "queue")
    run("EnqueueBlobs", ["queue", "x"], "x")
    run("DequeueBlobs", "queue", "y")


@case
def files():
    workspace.FeedBlob("x", IMAGES)
    workspace.FeedBlob("count", np.array([2]), option_for("cpu"))
    run("Save", "x", [], db="saved", db_type="minidb")
    run("Checkpoint", ["count", "x"], [], db="step%d", db_type="minidb")
    for name in ("saved", "step2"):
        run("Load", [], "x", db=name, db_type="minidb")


@case
def data_set():
    record = caffe2_pb2.TensorProtos()
    record.protos.add(data_type=caffe2_pb2.TensorProto.INT32, int32_data=[7])
    db = core.C.create_db("minidb", "records", core.C.Mode.new)
    db.new_transaction().put("0", record.SerializeToString())
    db.close()
    run("CreateDB", [], "reader", db="records", db_type="minidb")
    run("TensorProtosDBInput", "reader", "label", batch_size=1)


@case
def between_devices():
    if core.CurrentDeviceScope() == option_for("cuda"):
        workspace.FeedBlob("x", X)
        run("CopyGPUToCPU", "x", "on_host")
        run("CopyCPUToGPU", "on_host", "y")


def train_one_process(parallelize, **options):
    def layers(model, scale):
        rows = model.net.Gather(
            [model.create_param("table", [3, 4], Initializer("GivenTensorFill", values=X)), "rows"], "embedded"
        )
        hidden = brew.dropout(
            model, brew.fc(model, rows, "fc", 4, 2, ("GivenTensorFill", {"values": X[:2]})), "drop", is_test=0
        )
        return [hidden.Sqr().AveragedLoss()]

    model = model_helper.ModelHelper(name="parallel")
    with core.DeviceScope(option_for("cpu", seed=1)):
        rank = Rank(0, 1, str(Path.cwd()))
        rank.join()
        try:
            parallelize(
                model,
                lambda model: model.net.GivenTensorIntFill([], "rows", shape=[3], values=[2, 0, 1]),
                layers,
                devices=[0, 1],
                rendezvous=rank.rendezvous(),
                **options,
            )
            data_parallel_model.RunInitNet(model)
            data_parallel_model.RunNet(model, 1)
            data_parallel_model.Synchronize(model)
        finally:
            torch.distributed.destroy_process_group()


def sgd(model):
    optimizer.build_sgd(model, 0.1, momentum=0.5)


@case
def one_process_of_a_parallel_model():
    train_one_process(data_parallel_model.Parallelize_CPU, optimizer_builder_fun=sgd)


@case
def one_process_of_a_blockwise_model():
    train_one_process(data_parallel_model.Parallelize_CPU_BMUF, param_update_builder_fun=sgd)


@case
def the_norm_of_a_sparse_gradient():
    workspace.FeedBlob("x", X)
    workspace.FeedBlob("rows", np.array([2, 0, 2]))
    run("_SparseSumSqr", ["x", "rows"], "norm")


trained("Glu", values(2, 4))
