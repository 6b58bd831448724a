"""LSTM layers whose parameters are one vector in cuDNN's layout, and the way from there to LSTMCell's parameters."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from c2dropout import core, recurrent, workspace
from c2dropout.core import BlobReference
from c2dropout.core.building.references import BlobLike, Blobs, as_list
from c2dropout.helpers.parameters import chosen_parameter
from c2dropout.model_helper import ModelHelper
from c2dropout.parameter_info import ParameterTags
from c2dropout.rnn_cell.base import check_size, resolved

_SIDES = "input", "recurrent"
_UNIT_GATES = "input_gate", "forget_gate", "output_gate", "cell"
_CUDNN_GATES = "input_gate", "forget_gate", "cell", "output_gate"


class _Piece(NamedTuple):
    """One gate's weights or biases."""

    layer: int
    side: str
    name: str


def GetLSTMParamNames() -> dict[str, list[str]]:
    """The names of the gates' "weights" and "biases", in LSTMCell's order."""
    return {kind: [f"{gate}_{kind[0]}" for gate in _UNIT_GATES] for kind in ("weights", "biases")}


def InitFromLSTMParams(
    lstm_pblobs: Mapping[str, Mapping[str, BlobLike]], param_values: Mapping[str, Mapping[str, Any]]
) -> None:
    """Feeds an LSTM's parameters, which must exist, from an array for each gate.

    Args:
        lstm_pblobs: The names that `LSTM` gives with `return_params`.
        param_values: For "input", "recurrent" or both, an array under each of the names from `GetLSTMParamNames`.
    """
    for (side, arrays), (kind, names) in itertools.product(param_values.items(), GetLSTMParamNames().items()):
        blob = lstm_pblobs[side][kind]
        old, new = workspace.FetchBlob(blob), [np.ravel(arrays[name]) for name in names]
        for name, array in zip(names, new, strict=True):
            if 4 * array.size != old.size:
                raise ValueError(f'InitFromLSTMParams: {side} "{name}" needs {old.size // 4} values, got {array.size}')
        workspace.FeedBlob(blob, np.reshape(new, old.shape).astype(old.dtype))


def _piece_sizes(dim_in: int, dim_out: int, layers: int) -> dict[_Piece, int]:
    """In the order of the vector, which has every layer's weights before any biases."""
    sizes = {}
    for kind, layer, side, gate in itertools.product("wb", range(layers), _SIDES, _CUDNN_GATES):
        columns = 1 if kind == "b" else dim_in if (layer, side) == (0, "input") else dim_out
        sizes[_Piece(layer, side, f"{gate}_{kind}")] = dim_out * columns
    return sizes


def _split(net: core.Net, vector: BlobReference, sizes: Mapping[_Piece, int], stem: str) -> dict[_Piece, Any]:
    names = [f"{stem}_{side}_{name}_{layer}" for layer, side, name in sizes]
    return dict(zip(sizes, net.Split(vector, names, split=list(sizes.values()), axis=0), strict=True))


def _add_layer(
    net: core.Net, x: BlobLike, initial: Blobs, pieces: Mapping[_Piece, BlobReference], layer: int, width: int
) -> tuple[BlobReference, ...]:
    """Adds what an LSTMCell would, so that the RecurrentNetwork runs a layer at a time."""

    def parameters(side: str) -> list[BlobReference]:
        made = []
        for kind, names in GetLSTMParamNames().items():
            gates = [pieces[_Piece(layer, side, name)] for name in names]
            made.append(net.Concat(gates, [f"{side}_{kind}", f"{side}_{kind}_sizes"], axis=0)[0])
        return [net.Reshape(made[0], [f"{side}_matrix", f"{side}_old_shape"], shape=[4 * width, -1])[0], made[1]]

    sequence, step = net.FC([x, *parameters("input")], "i2h", axis=2), core.Net("cudnn_lstm_step")
    row, timestep, *previous = step.AddScopedExternalInputs("input_t", "timestep", "hidden_t_prev", "cell_t_prev")
    gates = step.Sum([step.FC([previous[0], *parameters("recurrent")], "gates_t", axis=2), row], "gates_t")
    new = step.LSTMUnit([*previous, gates, timestep], ["hidden_t", "cell_t"], sequence_lengths=False)
    starts, links = zip(previous, as_list(initial), strict=True), dict(zip(previous, new, strict=True))
    return recurrent.recurrent_net(net, step, [(row, sequence)], starts, links, timestep, "steps")


def cudnn_LSTM(
    model: ModelHelper,
    input_blob: BlobLike,
    initial_states: Blobs,
    dim_in: int,
    dim_out: int,
    scope: str,
    recurrent_params: Mapping[str, BlobLike] | None = None,
    input_params: Mapping[str, BlobLike] | None = None,
    num_layers: int = 1,
    return_params: bool = False,
) -> tuple[Any, ...]:
    """Adds stacked LSTM layers whose one parameter, `<scope>/lstm_weight`, has cuDNN's layout. They run on any device.

    Every blob that is named by a string is looked for under `scope`. All sequences are full.

    Args:
        initial_states: The hidden state and the cell, each [num_layers, batch, dim_out] or another shape of that size.
        recurrent_params, input_params: Blobs that gates start from in every layer, by `GetLSTMParamNames`'s names.
            Any other gate starts uniform in [0, 1].
    Returns:
        The output sequence, and all layers' last hidden states and cells. With `return_params` a pair follows: a net
        that copies each gate out of the parameter, and its outputs as `blobs["input" or "recurrent"][name][layer]`.
    """
    for name, size in (("dim_in", dim_in), ("dim_out", dim_out), ("num_layers", num_layers)):
        check_size("cudnn_LSTM", name, size)
    sizes, net, init = _piece_sizes(dim_in, dim_out, num_layers), model.net, model.param_init_net
    given = {"input": input_params or {}, "recurrent": recurrent_params or {}}
    if unknown := {*given["input"], *given["recurrent"]} - {piece.name for piece in sizes}:
        raise ValueError(f'cudnn_LSTM: "{min(unknown)}" is not among {GetLSTMParamNames()}')
    if len(states := as_list(initial_states)) != 2:
        raise ValueError(f"cudnn_LSTM: expected 2 initial states, hidden and cell, got {len(states)}")

    with core.NameScope(scope):
        fill = "UniformFill", dict[str, Any]()
        vector = chosen_parameter(model, "lstm_weight", sum(sizes.values()), (None, None), fill, ParameterTags.WEIGHT)
        if model.init_params and any(given.values()):
            starts = _split(init, vector, sizes, "lstm_init")
            for piece, blob in starts.items():
                if piece.name in given[piece.side]:
                    init.Reshape(given[piece.side][piece.name], [blob, blob + "_old_shape"], shape=[sizes[piece]])
            init.Concat(list(starts.values()), [vector, "lstm_init_sizes"], axis=0)

        pieces, output, lasts = _split(net, vector, sizes, "lstm_used"), resolved(input_blob), []
        by_layer = []
        for name, state in zip(("initial_hidden", "initial_cell"), states, strict=True):
            stack, _ = net.Reshape(state, [f"lstm_{name}", f"lstm_{name}_old_shape"], shape=[num_layers, -1, dim_out])
            by_layer.append(as_list(net.Split(stack, [f"layer_{n}/{name}" for n in range(num_layers)], axis=0)))
        for layer, initial in enumerate(zip(*by_layer, strict=True)):
            with core.NameScope(f"layer_{layer}"):
                output, hidden, _, cell = _add_layer(net, output, initial, pieces, layer, dim_out)
            lasts.append((hidden, cell))
        results = [net.Copy(output, "lstm_output")]
        for name, blobs in zip(("hidden", "cell"), zip(*lasts, strict=True), strict=True):
            results.append(net.Concat(blobs, [f"lstm_{name}_output", f"lstm_{name}_sizes"], axis=0)[0])
        if return_params:
            extracting, found = core.Net("lstm_param_extractor"), dict[str, Any]()
            for (layer, side, name), blob in _split(extracting, vector, sizes, "lstm").items():
                found.setdefault(side, {}).setdefault(name, {})[layer] = blob
            results.append((extracting, found))
    return tuple(results)
