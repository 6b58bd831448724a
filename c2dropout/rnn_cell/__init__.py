"""Recurrent cells, the cells that wrap and stack them, and functions that build whole layers."""

from c2dropout.rnn_cell.attending import AttentionCell, LSTMWithAttentionCell, MILSTMWithAttentionCell
from c2dropout.rnn_cell.base import RNNCell
from c2dropout.rnn_cell.dropout import DropoutCell
from c2dropout.rnn_cell.flat import GetLSTMParamNames, InitFromLSTMParams, cudnn_LSTM
from c2dropout.rnn_cell.functions import (
    LSTM,
    MILSTM,
    BasicRNN,
    LayerNormLSTM,
    LayerNormMILSTM,
    LSTMWithAttention,
    build_layers,
    layered_LSTM,
)
from c2dropout.rnn_cell.gated import (
    BasicRNNCell,
    LayerNormLSTMCell,
    LayerNormMILSTMCell,
    LSTMCell,
    LSTMInitializer,
    MILSTMCell,
)
from c2dropout.rnn_cell.stack import MultiRNNCell, MultiRNNCellInitializer
from c2dropout.rnn_cell.unrolled import UnrolledCell

_LSTM = build_layers  # Public programs make the function for a cell of their own from this, in spite of its name.

__all__ = [
    "LSTM", "MILSTM", "AttentionCell", "BasicRNN", "BasicRNNCell", "DropoutCell", "GetLSTMParamNames",
    "InitFromLSTMParams", "LSTMCell", "LSTMInitializer", "LSTMWithAttention", "LSTMWithAttentionCell", "LayerNormLSTM",
    "LayerNormLSTMCell", "LayerNormMILSTM", "LayerNormMILSTMCell", "MILSTMCell", "MILSTMWithAttentionCell",
    "MultiRNNCell", "MultiRNNCellInitializer", "RNNCell", "UnrolledCell", "cudnn_LSTM", "layered_LSTM",
]  # fmt: skip
