"""Decoders that attend to an encoder's outputs."""

from collections.abc import Sequence
from typing import Any

from c2dropout import attention, brew, core
from c2dropout.attention import AttentionType
from c2dropout.core import BlobReference
from c2dropout.core.building.references import BlobLike
from c2dropout.model_helper import ModelHelper
from c2dropout.rnn_cell.base import ExtraInputs, RNNCell, States, check_cell, check_size, resolved, resolved_or_none
from c2dropout.rnn_cell.gated import LSTMCell, MILSTMCell


class AttentionCell(RNNCell):
    """Runs `decoder_cell`, and then attends to `encoder_outputs` with that cell's output.

    The states are the decoder's, the context, and for SoftCoverage the coverage. The output is the decoder's joined to
    the context. An LSTM decoder's gates also read the previous context.

    Args:
        encoder_outputs, encoder_lengths: A sequence of width `encoder_output_dim`, and its lengths or None.
        weighted_encoder_outputs: The encoder's term in the scores. With None, it is a learnt projection.
        attention_memory_optimization: Computes the largest blob again in the backward pass, instead of saving it.
    """

    def __init__(
        self,
        encoder_output_dim: int,
        encoder_outputs: BlobLike,
        encoder_lengths: BlobLike | None,
        decoder_cell: RNNCell,
        decoder_state_dim: int,
        attention_type: int,
        weighted_encoder_outputs: BlobLike | None,
        attention_memory_optimization: bool,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if attention_type not in list(AttentionType):
            kinds = ", ".join(kind.name for kind in AttentionType)
            raise ValueError(
                f"{type(self).__name__}: attention_type must be an AttentionType ({kinds}), got {attention_type!r}"
            )
        self.attention_type = AttentionType(attention_type)
        self.attention_memory_optimization = attention_memory_optimization
        self.decoder_cell = check_cell(self, "decoder_cell", decoder_cell)
        self.decoder_state_dim = check_size(self, "decoder_state_dim", decoder_state_dim)
        self.encoder_output_dim = check_size(self, "encoder_output_dim", encoder_output_dim)
        self.encoder_outputs = encoder_outputs
        self.encoder_lengths = encoder_lengths
        self.weighted_encoder_outputs = weighted_encoder_outputs
        self._decoder_state_count = len(decoder_cell.get_state_names())
        self._has_coverage = self.attention_type is AttentionType.SoftCoverage
        # What has been computed from the encoder's outputs, so that several steps in one net compute it once.
        self._derived: dict[tuple[core.Net, str], BlobReference] = {}
        self._encoder_arguments: dict[str, Any] = {}
        self._latest: tuple[BlobReference, BlobReference] | None = None

    def get_state_names(self) -> Sequence[str]:
        names = list(self.decoder_cell.get_state_names())
        names[self.get_output_state_index()] = self.scope("hidden_t_external")
        own = ["attention_weighted_encoder_context_t", *["coverage_t"] * self._has_coverage]
        return [*names, *map(self.scope, own)]

    def get_output_state_index(self) -> int:
        return self.decoder_cell.get_output_state_index()

    def get_output_dim(self) -> int:
        return self.decoder_state_dim + self.encoder_output_dim

    def get_attention_weights(self) -> BlobReference:
        """The weights [batch, encoder steps, 1] of the step that was added last."""
        return self._latest_step()[1]

    def build_initial_coverage(self, model: ModelHelper) -> BlobReference:
        """Zeros, one for each encoder step: the first value of SoftCoverage's last state."""
        if not self._has_coverage:
            raise ValueError(f"{type(self).__name__}: only SoftCoverage has a coverage, not {self.attention_type.name}")
        self._derive(model, "coverage_weights")
        steps = model.net.Slice(model.net.Shape(self.encoder_outputs), starts=[0], ends=[1])
        return resolved(model.net.ConstantFill(steps, self.scope("initial_coverage"), value=0.0, input_as_shape=1))

    def prepare_input(self, model: ModelHelper, input_blob: BlobLike) -> BlobLike:
        arguments: dict[str, Any] = {"encoder_lengths": resolved_or_none(self.encoder_lengths)}
        if self._has_coverage:
            arguments["coverage_weights"] = self._derive(model, "coverage_weights")
        arguments["encoder_outputs_transposed"] = self._derive(model, "encoder_outputs_transposed")
        if self.attention_type is not AttentionType.Dot:
            given = resolved_or_none(self.weighted_encoder_outputs)
            arguments["weighted_encoder_outputs"] = given or self._derive(model, "weighted_encoder_outputs")
        self._encoder_arguments = arguments
        return self.decoder_cell.prepare_input(model, input_blob)

    def _derive(self, model: ModelHelper, name: str) -> BlobReference:
        """The transposed encoder outputs, or under any other name a learnt projection of them."""
        source, target, width = self.encoder_outputs, self.scope(name), self.encoder_output_dim
        key = model.net, core.ScopedName(target)
        if key not in self._derived:
            if name == "encoder_outputs_transposed":
                self._derived[key] = model.net.Transpose(source, target, axes=[1, 2, 0])
            else:
                self._derived[key] = brew.fc(model, source, target, width, width, axis=2)
        return self._derived[key]

    def _apply(
        self,
        model: ModelHelper,
        input_t: BlobLike,
        seq_lengths: BlobLike | None,
        states: Sequence[BlobLike],
        timestep: BlobLike,
        extra_inputs: ExtraInputs | None = None,
    ) -> States:
        if not self._encoder_arguments:
            raise RuntimeError(f"{type(self).__name__}: call prepare_input before adding a step")
        previous = [*map(resolved, states)]
        decoder_states, (context, *coverage) = self._split(previous)
        extras = [(context, self.encoder_output_dim), *(extra_inputs or ())]
        new = list(self.decoder_cell._apply(model, input_t, seq_lengths, decoder_states, timestep, extras))
        query = self.decoder_cell._prepare_output(model, new)

        arguments = {
            "encoder_output_dim": self.encoder_output_dim,
            "decoder_hidden_state_t": query,
            "decoder_hidden_state_dim": self.decoder_state_dim,
            "scope": self.name,
        } | self._encoder_arguments
        if self.attention_type is AttentionType.Recurrent:
            arguments["attention_weighted_encoder_context_t_prev"] = context
        elif self._has_coverage:
            arguments["coverage_t_prev"] = coverage[0]
        context, weights, recomputable, *coverage = _ATTEND[self.attention_type](model, **arguments)
        self._latest = query, weights
        if self.attention_memory_optimization:
            self.recompute_blobs = list(recomputable)

        index = self.get_output_state_index()
        new[index] = model.net.Copy(new[index], self.scope("hidden_t_external"))
        new += [context, *coverage]
        model.net.AddExternalOutput(*new)
        return new

    def _prepare_output(self, model: ModelHelper, states: States) -> BlobReference:
        return self._join(model, self._latest_step()[0], states[self._decoder_state_count])

    def _prepare_output_sequence(self, model: ModelHelper, state_outputs: States) -> BlobReference:
        decoder_outputs, own = self._split(state_outputs, blobs_per_state=2)
        return self._join(model, self.decoder_cell._prepare_output_sequence(model, decoder_outputs), own[0])

    def _leaf_cells(self) -> list[RNNCell]:
        return self.decoder_cell._leaf_cells()

    def _latest_step(self) -> tuple[BlobReference, BlobReference]:
        """The decoder's output, and the attention weights."""
        if self._latest is None:
            raise RuntimeError(f"{type(self).__name__} has not been applied yet")
        return self._latest

    def _split(self, blobs: States, blobs_per_state: int = 1) -> tuple[States, States]:
        """The decoder's blobs, and this cell's own."""
        count = blobs_per_state * self._decoder_state_count
        return blobs[:count], blobs[count:]

    def _join(self, model: ModelHelper, output: BlobReference, context: BlobReference) -> BlobReference:
        with self._name_scope():
            return resolved(brew.concat(model, [output, context], "states_and_context_combination", axis=2))


_ATTEND: dict[AttentionType, Any] = {
    AttentionType.Regular: attention.apply_regular_attention,
    AttentionType.Recurrent: attention.apply_recurrent_attention,
    AttentionType.Dot: attention.apply_dot_attention,
    AttentionType.SoftCoverage: attention.apply_soft_coverage_attention,
}


class LSTMWithAttentionCell(AttentionCell):
    """An AttentionCell whose decoder is one LSTMCell, named `<name>/decoder`."""

    _decoder_class = LSTMCell

    def __init__(
        self,
        encoder_output_dim: int,
        encoder_outputs: BlobLike,
        encoder_lengths: BlobLike | None,
        decoder_input_dim: int,
        decoder_state_dim: int,
        name: str | None,
        attention_type: int,
        weighted_encoder_outputs: BlobLike | None,
        forget_bias: float,
        lstm_memory_optimization: bool,
        attention_memory_optimization: bool,
        forward_only: bool = False,
    ) -> None:
        lstm = self._decoder_class(
            decoder_input_dim, decoder_state_dim, forget_bias, lstm_memory_optimization, name=f"{name}/decoder"
        )
        encoder = encoder_output_dim, encoder_outputs, encoder_lengths
        settings = attention_type, weighted_encoder_outputs, attention_memory_optimization
        super().__init__(*encoder, lstm, decoder_state_dim, *settings, name=name, forward_only=forward_only)


class MILSTMWithAttentionCell(LSTMWithAttentionCell):
    """The same with an MILSTMCell. Its arguments lack `encoder_lengths`, which may be given by keyword."""

    _decoder_class = MILSTMCell

    def __init__(
        self,
        encoder_output_dim: int,
        encoder_outputs: BlobLike,
        *args: Any,
        encoder_lengths: BlobLike | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(encoder_output_dim, encoder_outputs, encoder_lengths, *args, **kwargs)
