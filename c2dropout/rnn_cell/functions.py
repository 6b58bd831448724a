"""Whole recurrent layers, each added by one call."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from c2dropout.attention import AttentionType
from c2dropout.core.building.references import BlobLike, Blobs
from c2dropout.model_helper import ModelHelper
from c2dropout.rnn_cell.attending import LSTMWithAttentionCell
from c2dropout.rnn_cell.base import RNNCell, States
from c2dropout.rnn_cell.gated import BasicRNNCell, LayerNormLSTMCell, LayerNormMILSTMCell, LSTMCell, MILSTMCell
from c2dropout.rnn_cell.stack import MultiRNNCell
from c2dropout.rnn_cell.unrolled import UnrolledCell


def build_layers(
    cell_class: Callable[..., RNNCell],
    model: ModelHelper,
    input_blob: BlobLike,
    seq_lengths: BlobLike | None,
    initial_states: Blobs | None,
    dim_in: int,
    dim_out: int | Sequence[int],
    scope: str | None = None,
    outputs_with_grads: Iterable[int] = (0,),
    return_params: bool = False,
    memory_optimization: bool = False,
    forget_bias: float = 0.0,
    forward_only: bool = False,
    drop_states: bool = False,
    return_last_layer_only: bool = True,
    static_rnn_unroll_size: int | None = None,
    **cell_kwargs: Any,
) -> tuple[Any, ...]:
    """Makes a cell of width `dim_out`, or a stack for a list of widths, and applies it to `input_blob`.

    Args:
        seq_lengths, initial_states, outputs_with_grads: As for `RNNCell.apply_over_sequence`. The positions count
            from the top layer's first state.
        scope: The name of the cell or stack. Keywords not described here go to each cell.
        static_rnn_unroll_size: Writes out this many steps as ordinary operators, as UnrolledCell does.
    Returns:
        Each state's sequence followed by its last value: the top layer's, unless `return_last_layer_only` is false.
        With `return_params`, which needs a single LSTM layer, a dict of the parameters' names comes last.
    """
    widths = list(dim_out) if isinstance(dim_out, Sequence) else [dim_out]
    if not widths:
        raise ValueError("dim_out must have at least one width")
    settings: dict[str, Any] = dict(name=scope if len(widths) == 1 else None, forward_only=forward_only, **cell_kwargs)
    settings.update(forget_bias=forget_bias, memory_optimization=memory_optimization, drop_states=drop_states)
    layers = [
        cell_class(input_size=below, hidden_size=width, **settings)
        for below, width in itertools.pairwise([dim_in, *widths])
    ]
    cell = layers[0] if len(layers) == 1 else MultiRNNCell(layers, name=scope, forward_only=forward_only)
    names = []
    if return_params:
        if not isinstance(cell, LSTMCell):
            raise ValueError(f"return_params needs a single LSTM layer, got a {type(cell).__name__}; use model.params")
        names.append({"input": cell.get_input_params(), "recurrent": cell.get_recurrent_params()})
    if static_rnn_unroll_size is not None:
        cell = UnrolledCell(cell, static_rnn_unroll_size)

    top = 2 * sum(len(layer.get_state_names()) for layer in layers[:-1])
    positions = [top + position for position in outputs_with_grads]
    _, results = cell.apply_over_sequence(model, input_blob, seq_lengths, initial_states, positions)
    return *results[top if return_last_layer_only else 0 :], *names


def builder_for(cell_class: Callable[..., RNNCell]) -> Callable[..., tuple[Any, ...]]:
    """`build_layers` for one kind of cell."""
    builder = functools.partial(build_layers, cell_class)
    builder.__doc__ = build_layers.__doc__
    return builder


LSTM = builder_for(LSTMCell)
BasicRNN = builder_for(BasicRNNCell)
MILSTM = builder_for(MILSTMCell)
LayerNormLSTM = builder_for(LayerNormLSTMCell)
LayerNormMILSTM = builder_for(LayerNormMILSTMCell)


def layered_LSTM(
    model: ModelHelper,
    input_blob: BlobLike,
    seq_lengths: BlobLike | None,
    initial_states: Blobs | None,
    dim_in: int,
    dim_out: int | Sequence[int],
    scope: str,
    *args: Any,
    create_lstm: Callable[..., tuple[Any, ...]] = LSTM,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Calls `create_lstm` once for each width in `dim_out`, with `LSTM`'s arguments, and returns the last result.

    Layer n > 0 is named `<scope>_layer_<n>`. It starts from the last states of the layer below, so their widths must
    agree. For a usual stack, give `LSTM` the list of widths.
    """
    widths = list(dim_out) if isinstance(dim_out, Sequence) else [dim_out]
    if len(set(widths)) != 1:
        raise ValueError(f"layered_LSTM passes states up from layer to layer, so it needs one width, got {widths}")
    for layer, width in enumerate(widths):
        name = f"{scope}_layer_{layer}" if layer else scope
        results = create_lstm(model, input_blob, seq_lengths, initial_states, dim_in, width, name, *args, **kwargs)
        input_blob, initial_states, dim_in = results[0], results[1:4:2], width
    return results


def LSTMWithAttention(
    model: ModelHelper,
    decoder_inputs: BlobLike,
    decoder_input_lengths: BlobLike | None,
    initial_decoder_hidden_state: BlobLike,
    initial_decoder_cell_state: BlobLike,
    initial_attention_weighted_encoder_context: BlobLike,
    encoder_output_dim: int,
    encoder_outputs: BlobLike,
    encoder_lengths: BlobLike | None,
    decoder_input_dim: int,
    decoder_state_dim: int,
    scope: str | None,
    attention_type: int = AttentionType.Regular,
    outputs_with_grads: Iterable[int] = (0, 4),
    weighted_encoder_outputs: BlobLike | None = None,
    lstm_memory_optimization: bool = False,
    attention_memory_optimization: bool = False,
    forget_bias: float = 0.0,
    forward_only: bool = False,
) -> States:
    """Makes an LSTMWithAttentionCell named `scope`, and applies it to `decoder_inputs` from the three initial states.

    The arguments about the encoder and the attention are as for AttentionCell, and the rest as for `LSTM`.

    Args:
        decoder_input_lengths: The length of each sequence, or None.
        decoder_input_dim, decoder_state_dim: The widths of the decoder's input and of its states.
        outputs_with_grads: The positions of the results that will receive a gradient.

    Returns:
        The sequence and the last value of the hidden state, the cell, the context, and any coverage.
    """
    encoder = encoder_output_dim, encoder_outputs, encoder_lengths
    decoder = decoder_input_dim, decoder_state_dim
    memory = lstm_memory_optimization, attention_memory_optimization
    cell = LSTMWithAttentionCell(
        *encoder, *decoder, scope, attention_type, weighted_encoder_outputs, forget_bias, *memory, forward_only
    )
    states = [initial_decoder_hidden_state, initial_decoder_cell_state, initial_attention_weighted_encoder_context]
    if attention_type == AttentionType.SoftCoverage:
        states.append(cell.build_initial_coverage(model))
    return cell.apply_over_sequence(model, decoder_inputs, decoder_input_lengths, states, outputs_with_grads)[1]
