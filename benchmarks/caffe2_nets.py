"""Small and recurrent training steps with dropout, written for Caffe2."""

from __future__ import annotations

from typing import Any

import numpy as np

from caffe2.python import attention, brew, core, gru_cell, model_helper, optimizer, rnn_cell, workspace

RATIO = 0.3


def _input(model: Any, name: str, value: Any) -> Any:
    workspace.FeedBlob(blob := core.ScopedBlobReference(name), value)
    return model.net.AddExternalInput(blob)


def _noise(*shape: int) -> Any:
    return 0.1 * np.random.RandomState(0).randn(*shape).astype(np.float32)


def perceptron(model: Any, width: int, batch: int) -> None:
    """Four layers of FC, Relu and Dropout, a softmax loss, and SGD with momentum."""
    blob = _input(model, "x", _noise(batch, width))
    labels = _input(model, "label", np.random.RandomState(0).randint(width, size=batch).astype(np.int32))
    for layer in range(4):
        blob = brew.relu(model, brew.fc(model, blob, f"fc{layer}", width, width), f"relu{layer}")
        blob = brew.dropout(model, blob, f"drop{layer}", ratio=RATIO, is_test=False)
    model.AddGradientOperators([model.net.SoftmaxWithLoss([blob, labels], ["prob", "loss"])[1]])
    optimizer.build_sgd(model, 0.01, momentum=0.9)


def recurrent(model: Any, kind: str, width: int, batch: int, steps: int) -> None:
    """Two DropoutCells, forward and backward. An attention decoder is an LSTM stack that attends to as many steps."""
    make: Any = {"GRU": gru_cell.GRUCell, "RNN": rnn_cell.BasicRNNCell}.get(kind, rnn_cell.LSTMCell)
    more = {"activation": "tanh"} if kind == "RNN" else {}
    layers = [make(width, width, 0.5, False, name=f"cell{i}", **more) for i in range(2)]
    cells = [rnn_cell.DropoutCell(each, RATIO, False, is_test=False, name=f"drop{i}") for i, each in enumerate(layers)]
    cell = rnn_cell.MultiRNNCell(cells, name="stack")
    if kind == "Attention":
        memory, regular = _input(model, "memory", _noise(steps, batch, width)), attention.AttentionType.Regular
        cell = rnn_cell.AttentionCell(width, memory, None, cell, width, regular, None, False, name="attending")
    states = [_input(model, f"state{i}", _noise(1, batch, width)) for i in range(len(cell.get_state_names()))]
    # The original cannot train a plain cell that has lengths.
    lengths = None if kind == "RNN" else _input(model, "lengths", np.full(batch, steps, np.int32))
    output, _ = cell.apply_over_sequence(model, _input(model, "x", _noise(steps, batch, width)), lengths, states)
    model.AddGradientOperators([model.net.SumElements(model.net.Sqr(output), "loss")])


def created(kind: str, *sizes: int, **options: Any) -> Any:
    """A created net. Its blobs are in a name scope of its own, so that several can share a workspace."""
    model = model_helper.ModelHelper(name=kind)
    with core.NameScope(model.net.Name()):
        perceptron(model, *sizes) if kind == "MLP" else recurrent(model, kind, *sizes)
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net, **options)
    return model.net
