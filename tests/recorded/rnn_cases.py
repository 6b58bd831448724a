"""Recurrent models that run on the original Caffe2, through record_rnn.py, and on c2dropout, through the tests.

They must stay valid Python 3.8, and import nothing of ours. Each builder returns the blobs to differentiate, and then
any others to compare.
"""

import re
import zlib

from caffe2.proto import caffe2_pb2
from caffe2.python import core, gru_cell, model_helper, optimizer, recurrent, rnn_cell, workspace
from caffe2.python.attention import AttentionType

from .cases import fetch, ints, values

STEPS, BATCH, WIDTH = 3, 2, 2
X, LENGTHS, ENCODED, ENCODED_LENGTHS, CONTEXT = map(core.BlobReference, ["x", "len", "enc", "enc_len", "ctx"])
STATES = [core.BlobReference(f"state{position}") for position in range(6)]
FEEDS = {
    "x": values(STEPS, BATCH, WIDTH),
    "len": ints(3, 1),
    "enc": values(4, BATCH, 3),
    "enc_len": ints(2, 4),
    "ctx": values(1, BATCH, 3),
    "scale": values(WIDTH),
    **{str(blob): values(1, BATCH, WIDTH, seed=seed) for seed, blob in enumerate(STATES)},
}
MODELS = {}


def model_case(build):
    MODELS[build.__name__] = build
    return build


def layers(name, function, lengths, states, widths=WIDTH, **settings):
    def build(model):
        results = function(model, X, lengths, STATES[:states] or None, WIDTH, widths, "rnn", **settings)
        positions = () if settings.get("forward_only") else settings.get("outputs_with_grads", [0])
        return [results[position] for position in positions], results

    MODELS[name] = build


layers("lstm", rnn_cell.LSTM, LENGTHS, 2, forget_bias=0.5, outputs_with_grads=(0, 2))
layers("lstm_no_lengths", rnn_cell.LSTM, None, 2)
layers("lstm_last_states", rnn_cell.LSTM, LENGTHS, 2, outputs_with_grads=(1, 3))
layers("lstm_drop_states", rnn_cell.LSTM, LENGTHS, 2, drop_states=True)
layers("lstm_recomputed", rnn_cell.LSTM, LENGTHS, 2, memory_optimization=True)
layers("lstm_forward_only", rnn_cell.LSTM, LENGTHS, 2, forward_only=True)
layers("lstm_learnt_states", rnn_cell.LSTM, LENGTHS, 0, [3, WIDTH])
layers("lstm_unrolled", rnn_cell.LSTM, LENGTHS, 4, [WIDTH, WIDTH], static_rnn_unroll_size=STEPS)
layers("gru", gru_cell.GRU, LENGTHS, 1, forget_bias=0.5)
layers("gru_linear_before_reset", gru_cell.GRU, None, 1, linear_before_reset=True)
layers("gru_drop_states", gru_cell.GRU, LENGTHS, 1, drop_states=True)
layers("basic_tanh", rnn_cell.BasicRNN, None, 1, activation="tanh")
layers("basic_relu", rnn_cell.BasicRNN, None, 1, activation="relu")
# Caffe2 cannot differentiate this cell when it has lengths.
layers("basic_lengths", rnn_cell.BasicRNN, LENGTHS, 1, activation="tanh", forward_only=True)
layers("basic_drop_states", rnn_cell.BasicRNN, LENGTHS, 1, activation="tanh", forward_only=True, drop_states=True)


def lstm(name):
    return rnn_cell.LSTMCell(WIDTH, WIDTH, 0.0, False, name=name)


def stack(count, is_test=True, residual=None, name="stack"):
    cells = [
        rnn_cell.DropoutCell(lstm(f"lstm{n}"), 0.25, use_cudnn=n == 1, is_test=is_test, name=f"drop{n}")
        for n in range(count)
    ]
    return rnn_cell.MultiRNNCell(cells, residual, name=name)


def over_sequence(model, cell, states, outputs_with_grads=None):
    """For its gradient to be right, Caffe2 must be told of every state that the output is made from."""
    output, results = cell.apply_over_sequence(model, X, LENGTHS, states, outputs_with_grads)
    return [output], results[-2:]


@model_case
def dropout_stack(model):
    return over_sequence(model, stack(2), STATES[:4])


@model_case
def residual_inner(model):
    return over_sequence(model, stack(3, residual=[1], name=None), STATES)


@model_case
def residual_chain(model):
    return over_sequence(model, stack(3, residual=[0, 1, 2]), STATES, [0, 4, 8])


@model_case
def residual_unrolled(model):
    return over_sequence(model, rnn_cell.UnrolledCell(stack(2, residual=[1]), STEPS), STATES[:4], [0, 4])


@model_case
def mixed_nested(model):
    lower = rnn_cell.MultiRNNCell([gru_cell.GRUCell(WIDTH, WIDTH, 0.0, False, name="gru"), lstm(None)], name="lower")
    return over_sequence(model, rnn_cell.MultiRNNCell([lower, lstm("top")], name="all"), STATES[:5])


@model_case
def name_scope(model):
    with core.NameScope("gpu_0"):
        return over_sequence(model, stack(2, residual=[1]), STATES[:4], [0, 4])


@model_case
def one_step(model):
    timestep = model.param_init_net.ConstantFill(
        [], "t", shape=[1], value=1, dtype=core.DataType.INT32, device_option=core.DeviceOption(caffe2_pb2.CPU)
    )
    output, states = stack(2, residual=[1]).apply(model, STATES[5], LENGTHS, STATES[:4], timestep)
    return [output, states[1], states[3]], states


def attending(name, kind, encoder_lengths=ENCODED_LENGTHS, **settings):
    def build(model):
        decoder, encoder = (X, LENGTHS, *STATES[:2], CONTEXT), (3, ENCODED, encoder_lengths)
        results = rnn_cell.LSTMWithAttention(model, *decoder, *encoder, WIDTH, WIDTH, "att", kind, **settings)
        return [results[0], results[4]], results[1::2]

    MODELS["attention_" + name] = build


attending("regular", AttentionType.Regular)
attending("recurrent", AttentionType.Recurrent, None)
attending("dot", AttentionType.Dot)
attending("coverage", AttentionType.SoftCoverage)
attending("recomputed", AttentionType.Regular, attention_memory_optimization=True, weighted_encoder_outputs=ENCODED)


@model_case
def attention_over_stack(model):
    cell = rnn_cell.AttentionCell(
        3, ENCODED, ENCODED_LENGTHS, stack(2), WIDTH, AttentionType.Dot, None, False, name="a"
    )
    return over_sequence(model, cell, [*STATES[:4], CONTEXT], [4, 8])


@model_case
def attention_unrolled(model):
    cell = rnn_cell.LSTMWithAttentionCell(3, ENCODED, ENCODED_LENGTHS, WIDTH, WIDTH, "a", 1, None, 0.0, False, False)
    return over_sequence(model, rnn_cell.UnrolledCell(cell, STEPS), [*STATES[:2], CONTEXT], [0, 4])


@model_case
def own_step_net(model):
    step = core.Net("step")
    row, first, second, scale, timestep = step.AddExternalInput("row", "p", "q", "scale", "t")
    new_first = step.Tanh(step.Mul([step.Add([row, first], "sum"), scale], "scaled", broadcast=1), "new_p")
    new_second = step.Mul([step.Sigmoid(new_first, "gate"), second], "new_q")
    step.AddExternalOutput(new_first, new_second)
    starts, links = [(first, STATES[0]), (second, STATES[1])], {first: new_first, second: new_second}
    results = recurrent.recurrent_net(model.net, step, [(row, X)], starts, links, timestep, None, (0, 2), ["sum"])
    return [results[0], results[2]], results


def build(name):
    """The model with its gradient operators, and the blobs to compare."""
    model = model_helper.ModelHelper(name="model")
    targets, others = MODELS[name](model)
    squares = [model.net.Sqr(blob, core.BlobReference(f"square{n}")) for n, blob in enumerate(targets)]
    gradients = model.AddGradientOperators(squares) if targets else {}
    compared = {str(blob): blob for blob in [*targets, *others]}
    compared.update({f"d/{blob}": gradients[blob] for blob in [*model.params, *FEEDS] if blob in gradients})
    return model, compared


def initialize(init_net, parameters):
    workspace.RunNetOnce(init_net)
    for seed, blob in enumerate(parameters):
        workspace.FeedBlob(core.BlobReference(str(blob)), values(*workspace.FetchBlob(blob).shape, seed=seed))
    for blob, value in FEEDS.items():
        workspace.FeedBlob(blob, value)


def numbers(name):
    model, compared = build(name)
    initialize(model.param_init_net, model.params)
    workspace.RunNetOnce(model.net)
    return {
        "parameters": [str(blob) for blob in model.params],
        "blobs": {key: fetch(blob) for key, blob in compared.items()},
    }


# Hints that helpers leak into operators, and what depends on how gradient blobs happen to be named.
UNLISTED = [
    "order",
    "use_cudnn",
    "cudnn_exhaustive_search",
    "use_grad_hack",
    "backward_step_net",
    "backward_link_internal",
]


def listing(net):
    lines = []
    for op in net.op:
        words, inner = [f"{' '.join(op.output)} = {op.type}({' '.join(op.input)})"], []
        for message in sorted(op.arg, key=lambda each: each.name):
            if message.name == "step_net":
                inner = [" ".join(message.n.external_input), *listing(message.n)]
            elif message.name not in UNLISTED:
                found = [*message.ints, *message.floats, *(text.decode() for text in message.strings)]
                found += [getattr(message, field) for field in "fis" if message.HasField(field)]
                words.append(f"{message.name}={','.join(map(str, found))}")
        if op.type != "ZeroGradient":  # Here, an unused output needs no operator to give it a zero gradient.
            lines += [" ".join(words + [op.engine] * (op.type == "Dropout")), *inner]
    return [re.sub(r"\bmodel(_\d+)?/", "NET/", line) for line in lines]


def training_stack(model):
    return over_sequence(model, stack(2, is_test=False, residual=[1], name="s"), STATES[:4])


LISTED = {
    "training_stack": training_stack,
    **{name: MODELS[name] for name in ("lstm_recomputed", "lstm_forward_only", "gru", "basic_relu", "own_step_net")},
    **{name: MODELS[name] for name in ("lstm_unrolled", "attention_dot", "attention_coverage")},
}


def structure(name):
    model = model_helper.ModelHelper(name="model")
    LISTED[name](model)
    return listing(model.InitProto()) + listing(model.Proto())


SAVED = ["residual_chain", "gru", "attention_coverage", "lstm_unrolled"]


def save(name):
    """Whole training nets, as compressed bytes in hex."""
    model, _ = build(name)
    optimizer.build_sgd(model, 0.1, max_gradient_norm=1.0)
    nets = [zlib.compress(net.Proto().SerializeToString(), 9).hex() for net in (model.param_init_net, model.net)]
    return {"nets": nets, "parameters": [str(blob) for blob in model.params]}


def train_saved(saved):
    """The parameters after three steps."""
    init_net, net = (caffe2_pb2.NetDef.FromString(zlib.decompress(bytes.fromhex(text))) for text in saved["nets"])
    initialize(init_net, saved["parameters"])
    workspace.CreateNet(net)
    workspace.RunNet(net.name, 3)
    return {name: fetch(name) for name in saved["parameters"]}
