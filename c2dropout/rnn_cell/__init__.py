"""Recurrent cells, the cells that wrap and stack them, and functions that build whole layers."""

from c2dropout.rnn_cell.attending import AttentionCell, LSTMWithAttentionCell
from c2dropout.rnn_cell.base import RNNCell
from c2dropout.rnn_cell.dropout import DropoutCell
from c2dropout.rnn_cell.functions import LSTM, BasicRNN, LSTMWithAttention
from c2dropout.rnn_cell.gated import BasicRNNCell, LSTMCell, LSTMInitializer
from c2dropout.rnn_cell.stack import MultiRNNCell, MultiRNNCellInitializer
from c2dropout.rnn_cell.unrolled import UnrolledCell

__all__ = [
    "LSTM", "AttentionCell", "BasicRNN", "BasicRNNCell", "DropoutCell", "LSTMCell", "LSTMInitializer",
    "LSTMWithAttention", "LSTMWithAttentionCell", "MultiRNNCell", "MultiRNNCellInitializer", "RNNCell", "UnrolledCell",
]  # fmt: skip
