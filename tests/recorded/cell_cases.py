"""Cases of the less common cells, and of step nets that search. The rules of cases.py hold here too."""

from functools import partial

import numpy as np

from caffe2.python import core, model_helper, recurrent, rnn_cell, workspace
from caffe2.python.attention import AttentionType

from .cases import fetch, values
from .rnn_cases import BATCH, CONTEXT, ENCODED, ENCODED_LENGTHS, LENGTHS, STATES, STEPS, WIDTH, X, initialize, lstm

NUMBERS, STRUCTURES = {}, {}


def trained(build):
    """The results, the first of which is differentiated, and the gradient of the input and of each parameter."""
    model = model_helper.ModelHelper(name="model")
    results = build(model)
    gradients = model.AddGradientOperators([model.net.Sqr(results[0], "square")])
    initialize(model.param_init_net, model.params)
    workspace.RunNetOnce(model.net)
    found = {f"d/{blob}": fetch(gradients[blob]) for blob in [X, *model.params]}
    return {**found, **{str(blob): fetch(blob) for blob in results}}


def first_values(function):
    model = model_helper.ModelHelper(name="model")
    function(model, X, LENGTHS, None, WIDTH, WIDTH, "rnn")
    workspace.RunNetOnce(model.param_init_net)
    return [[str(blob), str(blob).endswith("_w") or workspace.FetchBlob(blob).tolist()] for blob in model.params]


def layers(function, widths, model, **settings):
    return function(model, X, LENGTHS, None, WIDTH, widths, "rnn", forget_bias=0.5, **settings)


for kind in ("MILSTM", "LayerNormLSTM", "LayerNormMILSTM"):
    NUMBERS[kind] = partial(trained, partial(layers, getattr(rnn_cell, kind), [3, WIDTH]))
    STRUCTURES[f"{kind}_first_values"] = partial(first_values, getattr(rnn_cell, kind))
NUMBERS["MILSTM_recomputed"] = partial(trained, partial(layers, rnn_cell.MILSTM, 3, memory_optimization=True))
NUMBERS["own_function"] = partial(trained, partial(layers, partial(rnn_cell._LSTM, rnn_cell.LSTMCell), 3))


def layered():
    """It has no gradients, since Caffe2 loses those that pass from one layer's first states to the layer below."""
    model = model_helper.ModelHelper(name="model")
    results = layers(rnn_cell.layered_LSTM, [3, 3, 3], model)
    initialize(model.param_init_net, model.params)
    workspace.RunNetOnce(model.net)
    return {str(blob): fetch(blob) for blob in results}


NUMBERS["layered_LSTM"] = layered


def attending(model):
    decoder = rnn_cell.MILSTMCell(WIDTH, WIDTH, 0.0, False, name="a/decoder")
    cell = rnn_cell.AttentionCell(
        3, ENCODED, ENCODED_LENGTHS, decoder, WIDTH, AttentionType.Regular, None, False, name="a"
    )
    return cell.apply_over_sequence(model, X, LENGTHS, [*STATES[:2], CONTEXT], [0, 4])[:1]


NUMBERS["attending_MILSTM"] = partial(trained, attending)


def outputs_of_stacks():
    stacks = [rnn_cell.MultiRNNCell([lstm(None)] * 3, each, name="s") for each in (None, [1], [2], [0, 1, 2])]
    return [[each.output_indices, each.output_connected_layers, each.layer_scoper(1)("h")] for each in stacks]


STRUCTURES["outputs_of_stacks"] = outputs_of_stacks


def fed_from_gates():
    model = model_helper.ModelHelper(name="model")
    names = rnn_cell.LSTM(model, X, LENGTHS, None, 3, WIDTH, "rnn", return_params=True)[-1]
    workspace.RunNetOnce(model.param_init_net)
    gates, arrays = rnn_cell.GetLSTMParamNames(), {"input": {}, "recurrent": {}}
    for side, columns in (("input", 3), ("recurrent", WIDTH)):
        for name in gates["weights"] + gates["biases"]:
            arrays[side][name] = values(WIDTH, columns if name.endswith("w") else 1, seed=len(name) + columns)
    rnn_cell.InitFromLSTMParams(names, arrays)
    return {str(blob): fetch(blob) for blob in model.params}


NUMBERS["fed_from_gates"] = fed_from_gates


def by_hand(step, links, feeds):
    """A RecurrentNetwork with no gradient. Each link is a blob of the step, its state, an offset and a window."""
    states = list(dict.fromkeys(link[1] for link in links))
    internal, external, offset, window = zip(*links)
    for name, value in feeds.items():
        workspace.FeedBlob(name, value)
    outputs = [f"{state}_all" for state in states]
    op = core.CreateOperator(
        "RecurrentNetwork",
        list(feeds),
        [*outputs, "steps"],
        recurrent_states=states,
        initial_recurrent_state_ids=[list(feeds).index(f"{state}_start") for state in states],
        alias_src=states,
        alias_dst=outputs,
        alias_offset=[0] * len(states),
        link_internal=internal,
        link_external=external,
        link_offset=offset,
        link_window=window,
        step_net=step.Proto(),
        timestep="timestep",
    )
    workspace.RunOperatorOnce(op)
    return {name: fetch(name) for name in outputs}


def search():
    """Keeps the best three of nine sums. The states are [1, 3, 1], and the step writes them as [1, 3]."""
    step = core.Net("step")
    scores, _ = step.Reshape(step.AddExternalInput("before"), ["flat", "old"], shape=[3])
    sums = step.Add([step.AddExternalInput("table"), scores], "sums", broadcast=1, axis=0)
    step.Reshape(sums, [sums, "older"], shape=[1, -1])
    step.Cast(step.TopK(sums, ["after", "best"], k=3)[1], "chosen", to=core.DataType.FLOAT)
    links = [("before", "score", 0, 1), ("after", "score", 1, 1), ("unread", "path", 0, 1), ("chosen", "path", 1, 1)]
    feeds = {"x": values(4, 3, 1), "score_start": values(1, 3, 1), "path_start": values(1), "table": values(3, 3)}
    return by_hand(step, links, feeds)


def moving_sum(window):
    """The step writes one state twice, and sums its latest values after each write."""
    step = core.Net("step")
    latest, before = step.AddExternalInput("latest", "before")
    new = step.Cos(before, "new")
    first = step.ReduceSum(latest, "first", axes=[0])
    step.Scale(new, new, scale=3.0)
    step.Add([first, step.ReduceSum(latest, "second", axes=[0])], "after")
    links = [
        ("latest", "item", 0, window),
        ("new", "item", window - 1, 1),
        ("before", "sum", 0, 1),
        ("after", "sum", 1, 1),
    ]
    feeds = {"x": values(4, BATCH, 1), "item_start": values(window - 1, BATCH, 3), "sum_start": values(3)}
    return by_hand(step, links, feeds)


NUMBERS.update(search=search, window_of_1=partial(moving_sum, 1), window_of_3=partial(moving_sum, 3))


def steps_of(function, names):
    model = model_helper.ModelHelper(name="model")
    function(model, X, LENGTHS, None, WIDTH, [WIDTH, 3], "s")
    initialize(model.param_init_net, model.params)
    workspace.RunNetOnce(model.net)
    workspace.FeedBlob("s/layer_0/initial_cell_state", np.ones(WIDTH, np.float32))  # As an optimizer would.
    found = recurrent.retrieve_step_blobs(model.net, "p")
    names = ["input_t", "s/layer_0/cell_t_prev", "s/layer_1/hidden_t_prev", *names]
    wanted = [f"p_{name}{step}" for name in names for step in range(STEPS)]
    assert {name.encode() for name in wanted} <= set(found)
    return {name: fetch(name) for name in wanted}


NUMBERS["steps_by_layer"] = partial(steps_of, rnn_cell.LSTM, ["s/layer_1/i2h", "s/layer_1/cell_state"])
NUMBERS["steps_by_step"] = partial(steps_of, rnn_cell.MILSTM, ["s/layer_1/gates_t", "s/layer_1/cell_t"])
