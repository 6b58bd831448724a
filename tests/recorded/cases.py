"""Scripts that run on the original Caffe2, through record.py, and on c2dropout, through the tests.

They must stay valid Python 3.8, and import nothing of ours. Each returns plain data.
"""

import re

import numpy as np

from caffe2.proto import caffe2_pb2
from caffe2.python import brew, cnn, core, model_helper, optimizer, recurrent, workspace
from caffe2.python.modeling.initializers import Initializer

CASES = {}


def values(*shape, seed=0, low=-1.0):
    return np.random.RandomState(seed + sum(shape)).uniform(low, 1, shape).astype(np.float32)


def ints(*items):
    return np.array(items, np.int32)


def array(value):
    data = [float(f"{item:.7g}") for item in value.ravel()] if value.dtype.kind == "f" else value.ravel().tolist()
    return {"dtype": value.dtype.name, "shape": list(value.shape), "data": data}


def fetch(blob):
    if isinstance(blob, core.GradientSlice):
        return [array(workspace.FetchBlob(part)) for part in blob]
    return array(workspace.FetchBlob(blob))


def listing(net):
    """One line for each operator, without the counters that depend on what the process has built before."""

    def argument(message):
        found = [value for field, value in message.ListFields() if field.name != "name"]
        value = found[0] if found else []
        return f"{message.name}={value if isinstance(value, (int, float, bytes)) else list(value)}"

    lines = []
    for op in net.Proto().op:
        words = [f"{', '.join(op.output)} = {op.type}({', '.join(op.input)})", *sorted(map(argument, op.arg))]
        words += [op.engine, "gradient" * op.is_gradient_op, "cuda" * op.device_option.device_type]
        line = " ".join(filter(None, words))
        lines.append(re.sub(r"SgdOptimizer_\d+", "SgdOptimizer", line).replace(net.Name() + "/", "NET/"))
    return lines


def case(function):
    CASES[function.__name__] = function
    return function


@case
def messages():
    def describe(message):
        fields = {
            field.name: [
                field.number,
                field.type,
                "repeated" if isinstance(field.default_value, list) else "single",
                field.GetOptions().packed,
                field.default_value if field.has_default_value else None,
                (field.message_type or field.enum_type or field).full_name,
            ]
            for field in message.fields
        }
        enums = {enum.name: {value.name: value.number for value in enum.values} for enum in message.enum_types}
        return {**fields, **enums, **{nested.name: describe(nested) for nested in message.nested_types}}

    elsewhere = "MetaNetDef", "ModelInfo", "BlobsMap", "NetsMap", "PlansMap", "StringMap"  # In its metanet.proto.
    types = caffe2_pb2.DESCRIPTOR.message_types_by_name
    found = {name: describe(message) for name, message in types.items() if name not in elsewhere}
    return {**found, "devices": dict(caffe2_pb2.DeviceTypeProto.items()), "aliases": [caffe2_pb2.CPU, caffe2_pb2.CUDA]}


@case
def serialized_operator():
    option = core.DeviceOption(caffe2_pb2.CUDA, 2, random_seed=9, node_name="n")
    arguments = dict(f=0.5, i=-3, b=True, s="text", fs=[0.25], ns=(1, 2), ss=["a"], a=np.eye(2), none=None, empty=[])
    with core.NameScope("outer"):
        op = core.CreateOperator(
            "Any", ["x", core.BlobReference("y")], "z", "name", ["c"], option, engine="A,B", **arguments
        )
    return op.SerializeToString().hex()


def mlp(**dropout):
    model = model_helper.ModelHelper(name="mlp")
    hidden = brew.relu(model, brew.fc(model, "x", "fc1", 4, 5), "relu1")
    hidden = brew.dropout(model, hidden, "drop1", ratio=0.3, **dropout)
    _, loss = model.net.SoftmaxWithLoss([brew.fc(model, hidden, "fc2", 5, 3), "label"], ["prob", "loss"])
    return model, loss


@case
def seeded_masks():
    """The original skips the engine, which it does not know."""
    option = core.DeviceOption(caffe2_pb2.CPU, random_seed=1701)
    with core.DeviceScope(option):
        net, step = core.Net("net"), core.Net("step")
        for position, ratio in enumerate([0.5, 0.3, 0.9]):
            net.Dropout("x", [f"y{position}", f"mask{position}"], ratio=ratio, is_test=0, engine="MT19937")
        step.AddExternalInput("row", "before")
        dropped, _ = step.Dropout("row", ["dropped", "mask"], ratio=0.3, is_test=0, engine="MT19937")
        step.AddExternalOutput(step.Add([dropped, step.Scale("before", "nothing", scale=0.0)], "after"))
        looped = recurrent.recurrent_net(
            net, step, [("row", "x")], [("before", "start")], {"before": "after"}, scope="r"
        )
    workspace.FeedBlob("start", np.ones((1, 2, 21), np.float32), option)
    workspace.FeedBlob("x", np.ones((3, 2, 21), np.float32), option)
    workspace.CreateNet(net)
    masks = []
    for steps in (3, 5, 2):
        workspace.FeedBlob("x", np.ones((steps, 2, 21), np.float32), option)
        workspace.RunNet(net)
        masks.append([np.packbits(workspace.FetchBlob(y) != 0).tobytes().hex() for y in ("y0", "y1", "y2", looped[0])])
    return masks


@case
def cnn_subclass():
    class Model(cnn.CNNModelHelper):
        def __init__(self):
            cnn.CNNModelHelper.__init__(self, "NHWC", "subclass", ws_nbytes_limit=64)
            self.use_cudnn = False

        def Block(self, x, name, before, after):
            x = self.Conv(x, name, before, after, 3, weight_init=self.MSRAInit, bias_init=self.ConstantInit(0.5), pad=1)
            return self.Relu(self.SpatialBN(x, name + "_bn", after, is_test=False), name + "_relu")

    model = Model()
    x = model.MaxPool(model.LRN(model.Block("x", "a", 2, 4), "norm", size=3), "pool", kernel=2, stride=2)
    x = model.Concat([model.GroupConv(x, "b", 4, 4, 1, group=2), model.Sum([x, x], "twice")], "both")
    x = model.Dropout(model.AveragePool(x, "mean", global_pooling=True), "drop", ratio=0.25, is_test=False)
    probabilities = model.Softmax(model.FC(x, "fc", 8, 3, model.XavierInit, model.ZeroInit), "prob")
    model.AddGradientOperators([model.AveragedLoss(model.LabelCrossEntropy([probabilities, "label"], "each"), "loss")])
    model.AddWeightDecay(0.125)
    # The arguments that helpers leak into operators have no effect.
    lines = [
        re.sub(r" (use_cudnn|cudnn_exhaustive_search|exhaustive_search|ws_nbytes_limit)=\d+", "", line)
        for line in listing(model.net)
    ]
    return {
        "net": [line for line in lines if "gradient" not in line],
        "init": listing(model.param_init_net),
        "lists": [[str(blob) for blob in blobs] for blobs in (model.params, model.weights, model.GetComputedParams())],
        "options": [model.CPU.device_type, model.GPU.device_type, model.arg_scope],
    }


@case
def training_net():
    model, loss = mlp(is_test=False, use_cudnn=False)
    gradients = model.AddGradientOperators([loss])
    optimizer.build_sgd(model, 0.1, momentum=0.9)
    return {
        "net": listing(model.net),
        # Caffe2 also fills a constant that momentum never reads.
        "init": [line for line in listing(model.param_init_net) if not line.startswith("ONE_")],
        "inputs": list(model.Proto().external_input),
        "gradients": {str(blob): str(gradient) for blob, gradient in gradients.items()},
        "lists": [[str(blob) for blob in blobs] for blobs in (model.params, model.weights, model.biases)],
    }


@case
def helpers_in_scopes():
    model = model_helper.ModelHelper(name="scoped")
    with core.NameScope("gpu_0"), core.DeviceScope(core.DeviceOption(caffe2_pb2.CUDA)):
        first = brew.fc(model, "x", "fc", 2, 3, weight_init=("GaussianFill", {"std": 0.5}), axis=2)
        first = brew.tanh(model, brew.dropout(model, first, first, is_test=0), "tanh")
        with brew.arg_scope([brew.dropout], ratio=0.25, use_cudnn=False):
            second = brew.dropout(model, first, "drop", is_test=1)
            third = brew.dropout(model, first, "drop2", is_test=0, use_cudnn=True, ratio=0.75)
        joined = brew.concat(model, [first, second, third, third], "joined")
        scores = brew.sum(model, [brew.softmax(model, joined, "soft"), brew.softmax(model, joined)], "scores")
        brew.accuracy(model, [scores, "label"], "accuracy")
    brew.iter(model, "iteration")
    with core.DeviceScope(core.DeviceOption(caffe2_pb2.CUDA)):
        model.AddGradientOperators([scores])
    return [listing(model.param_init_net), listing(model.net)]


@case
def made_up_names():
    net = core.Net("names")
    net.Relu("x").Tanh().FC(["w", "b"], "o")
    net.Relu("x")
    net.Split("x", 2)
    net.Const([1.0, 2.0])
    names = [net.NextName(), net.NextName("p"), net.NextScopedBlob(), net.NextBlob("o"), net.NextBlob("o")]
    with core.NameScope("s"):
        names += [net.Relu("x"), net.NextScopedBlob("a"), net.NextScopedBlob("a"), net.NextBlob("a")]
    return [listing(net), [str(name).replace(net.Name(), "NET") for name in names]]


def gradient_net(name, *lines):
    def run():
        net = core.Net("gradients")
        for line in lines:
            outputs, kind, inputs = re.fullmatch(r"(.*) = (\w+)\((.*)\)", line).groups()
            getattr(net, kind)(inputs.split(", "), outputs.split(", "))
        gradients = net.AddGradientOperators(["y"])
        return [listing(net), {str(blob): str(gradient) for blob, gradient in gradients.items()}]

    CASES["gradient_of_" + name] = run


gradient_net("fan_out", "a = Relu(x)", "b = Tanh(x)", "c = Sigmoid(x)", "y = Sum(a, b, c)")
gradient_net("residual", "a = Relu(x)", "y = Sum(a, x)")
gradient_net("repeats", "a = Sum(x, x)", "b = Mul(a, a)", "y = Add(b, b)")
gradient_net("in_place", "a = FC(x, w, b)", "a = Relu(a)", "y = Tanh(a)")
gradient_net("a_stop", "a = FC(x, w, b)", "a = StopGradient(a)", "y = FC(a, w, b)")
gradient_net("two_gathers", "a = Gather(w, i)", "b = Gather(w, j)", "y = Mul(a, b)")


def operator(name, kind, inputs, outputs=1, differentiate=0, **arguments):
    """Its outputs, and the gradients of its inputs for a random gradient of output `differentiate`."""

    def run():
        names = [f"in{position}" for position in range(len(inputs))]
        for blob, value in zip(names, inputs):
            workspace.FeedBlob(blob, value)
        net = core.Net("operator")
        written = [f"out{position}" for position in range(outputs)] if isinstance(outputs, int) else outputs
        getattr(net, kind)(names, written, **arguments)
        workspace.RunNetOnce(net)
        results = {blob: fetch(blob) for blob in written}
        if differentiate is not None:
            target = written[differentiate]
            workspace.FeedBlob("slope", np.asarray(values(*results[target]["shape"], seed=9)))
            gradients = net.AddGradientOperators({target: net.AddExternalInput("slope")})
            workspace.RunNetOnce(net)
            results.update({blob + "_grad": fetch(gradients[blob]) for blob in names if blob in gradients})
        return results

    CASES["operator_" + name] = run


A, B, POSITIVE, LABELS = values(3, 4), values(3, 4, seed=1), values(3, 4, seed=2, low=0.2), ints(0, 3, 1)
for _kind in ("Relu", "Tanh", "Sigmoid", "Softmax", "Negative", "Sqr", "AveragedLoss", "SumElements", "Copy"):
    operator(_kind, _kind, [A])
for _kind in ("Add", "Sub", "Mul", "Div"):
    operator(_kind, _kind, [A, POSITIVE])
    operator(_kind + "_numpy", _kind, [values(3, 1), values(4, low=0.2)])
    operator(_kind + "_legacy", _kind, [values(2, 3, 2), values(3, low=0.2)], broadcast=1, axis=1)
    operator(_kind + "_scalar", _kind, [A, values(1, low=0.2)], broadcast=1)
operator("Gelu", "Gelu", [3 * A])
operator("Gelu_fast", "Gelu", [3 * A], fast_gelu=True)
operator("Swish", "Swish", [3 * A])
gradient_net("gated", "a = Gelu(x)", "y = Swish(a)")
operator("Div_integers", "Div", [ints(7, -7), ints(2, 2)], differentiate=None)
operator("Scale", "Scale", [A], scale=-2.5)
operator("Pow", "Pow", [POSITIVE], exponent=1.5)
operator("Sum", "Sum", [A, B, POSITIVE])
operator("Max", "Max", [A, B, A])
operator("WeightedSum", "WeightedSum", [A, values(1), B, values(1, seed=1)])
operator("WeightedSum_weights", "WeightedSum", [A, values(1), B, values(1, seed=1)], grad_on_w=1)
operator("SumElements_average", "SumElements", [A], average=1)
operator("SumSqrElements", "SumSqrElements", [A], differentiate=None)
operator("Softmax_4d", "Softmax", [values(2, 2, 1, 3)])
operator("Softmax_axis", "Softmax", [values(2, 2, 3)], axis=2)
operator("FC", "FC", [values(3, 2, 2), values(2, 4), values(2)])
operator("FC_axes", "FC", [values(2, 2, 3), values(1, 2, 3), values(2)], axis=2, axis_w=2)
operator("SoftmaxWithLoss", "SoftmaxWithLoss", [A * 30, LABELS], 2, 1)
operator("SoftmaxWithLoss_weights", "SoftmaxWithLoss", [A, LABELS, values(3, low=0)], 2, 1, scale=2.0)
operator("SoftmaxWithLoss_no_weight", "SoftmaxWithLoss", [A, LABELS, np.zeros(3, np.float32)], 2, 1)
operator("SoftmaxWithLoss_soft", "SoftmaxWithLoss", [A, POSITIVE / POSITIVE.sum(1)[:, None]], 2, 1, label_prob=1)
operator("LabelCrossEntropy", "LabelCrossEntropy", [POSITIVE, LABELS])
operator("LabelCrossEntropy_zero", "LabelCrossEntropy", [A * 0, LABELS])
operator("Accuracy", "Accuracy", [A, LABELS], differentiate=None)
operator("Accuracy_ties", "Accuracy", [A * 0, LABELS], differentiate=None, top_k=2)
operator("Concat", "Concat", [A, values(3, 1)], 2)
operator("Concat_nhwc", "Concat", [values(1, 2, 1, 2), values(1, 2, 1, 1)], 2, order="NHWC")
operator("Concat_new_axis", "Concat", [A, B], 2, axis=-1, add_axis=1)
operator("Split", "Split", [A], 2, None, axis=1, split=[1, 3])
operator("Split_new_axis", "Split", [A], 3, None, axis=0, add_axis=1)
operator("Gather", "Gather", [A, ints([2, 0], [2, 1])])
operator("Gather_dense", "Gather", [A, ints(2, 0, 2)], dense_gradient=1)
operator("Gather_axis", "Gather", [A, ints(3, 0, 3)], axis=1)
operator("Unique", "Unique", [ints(5, 2, 5, 1)], 2, None)
for _kind in ("UnsortedSegmentSum", "UnsortedSegmentMean"):
    operator(_kind, _kind, [A, ints(2, 0, 2)], differentiate=None)
operator("SparseToDense", "SparseToDense", [ints(3, 0, 3), A], differentiate=None)
operator("ScatterWeightedSum", "ScatterWeightedSum", [A, values(1), ints(2, 0, 2), B, values(1)], ["in0"], None)
operator("Lars", "Lars", [A, B, values(1, low=0), values(1, low=0.5), values(1, low=0.9)], 1, None, offset=0.25)
operator("ConstantFill", "ConstantFill", [], 1, None, shape=[2], value=3)
operator("ConstantFill_like", "ConstantFill", [ints(1, 2)], 1, None, extra_shape=[2], value=1.5)
operator("ConstantFill_shape", "ConstantFill", [np.array([1, 2])], 1, None, input_as_shape=1, dtype=5, value=1)
operator("GivenTensorFill", "GivenTensorFill", [], 1, None, shape=[3, 4], values=A)
operator("GivenTensorIntFill", "GivenTensorIntFill", [], 1, None, shape=[3], values=LABELS)
operator("Dropout_test", "Dropout", [A], is_test=1)
operator("DropoutGrad", "DropoutGrad", [A, B > 0], 1, None, ratio=0.3)
for _policy, _arguments in {
    "step": dict(stepsize=3, gamma=0.5),
    "exp": dict(gamma=0.9),
    "inv": dict(gamma=0.1, power=0.75),
    "poly": dict(max_iter=8, power=2.0),
    "linearWarmup": dict(start_multiplier=0.2, num_iter=4),
    "constantWarmup": dict(multiplier=0.2, num_iter=4),
    "hill": dict(num_iter=3, start_multiplier=0.1, gamma=0.2, power=0.7, end_multiplier=0.6),
    "alter": dict(active_period=2, inactive_period=3, active_first=False),
    "gate": dict(num_iter=3, multiplier_1=0.5, multiplier_2=0.1),
    "pieceWarmup": dict(m1=0.1, n1=2, m2=0.3, n2=5, m3=0.7),
}.items():

    def _rates(policy=_policy, arguments=_arguments):
        rates = []
        for iteration in range(11):
            workspace.FeedBlob("i", np.array([iteration]))
            workspace.RunOperatorOnce(
                core.CreateOperator("LearningRate", "i", "r", base_lr=2.0, policy=policy, **arguments)
            )
            rates.append(workspace.FetchBlob("r"))
        return array(np.array(rates))

    CASES["policy_" + _policy] = _rates


def training(name, **settings):
    """Ten steps of a model with an embedding, some of whose rows repeat in a batch."""

    def run():
        model = model_helper.ModelHelper(name="training")
        table = model.create_param("table", [5, 4], Initializer("XavierFill"))
        hidden = brew.tanh(model, brew.fc(model, model.net.Gather([table, "rows"], "x"), "fc1", 4, 3), "tanh")
        hidden = brew.dropout(model, hidden, "drop", is_test=True)
        _, loss = model.net.SoftmaxWithLoss([brew.fc(model, hidden, "fc2", 3, 4), "label"], ["prob", "loss"])
        model.AddGradientOperators([loss])
        optimizer.build_sgd(model, 0.3, **settings)
        workspace.RunNetOnce(model.param_init_net)
        for param in model.params:
            workspace.FeedBlob(param, values(*workspace.FetchBlob(param).shape))
        clips = "max_gradient_norm" in settings  # Caffe2's norm is wrong for rows that repeat.
        workspace.FeedBlob("rows", ints(4, 1, 3, 0) if clips else ints(4, 1, 4, 0, 4, 1))
        workspace.FeedBlob("label", ints(0, 1, 2, 3) if clips else ints(0, 1, 2, 3, 0, 1))
        if settings.get("allow_lr_injection"):
            workspace.FeedBlob("lr_injection", np.array([0.5], np.float32), core.DeviceOption(caffe2_pb2.CPU))
        workspace.CreateNet(model.net)
        workspace.RunNet(model.net, 10)
        return {str(blob): fetch(blob) for blob in [*model.params, loss, "optimizer_iteration"]}

    CASES["sgd_" + name] = run


training("plain")
training("nesterov", momentum=0.9, policy="step", stepsize=4, gamma=0.5)
training("momentum", momentum=0.5, nesterov=False, sparse_dedup_aggregator="mean")
training("clipped", max_gradient_norm=0.2, allow_lr_injection=True)
training("lars", lars=0.5, sparse_dedup_aggregator="sum")


@case
def inferred_shapes():
    model, loss = mlp(is_test=False)
    model.AddGradientOperators([loss])
    shapes, types = workspace.InferShapesAndTypes(
        [model.param_init_net, model.net],
        {"x": [7, 4], "label": [7]},
        blob_types={"x": core.DataType.FLOAT, "label": core.DataType.INT32},
    )
    return [shapes, types]
