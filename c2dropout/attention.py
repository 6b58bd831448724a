"""One step of attention: weighs an encoder's outputs by how well they match a decoder's state.

With E encoder steps, a batch of N and an encoder width D, `encoder_outputs_transposed` is [N, D, E], and
`weighted_encoder_outputs` is [E, N, D]. Each function returns the context [1, N, D], the weights [N, E, 1], and the
large blobs that are worth recomputing for the backward pass. Positions past `encoder_lengths` get no weight.
"""

import enum
from typing import Any

from c2dropout import brew
from c2dropout.core import BlobReference
from c2dropout.core.building.references import BlobLike
from c2dropout.model_helper import ModelHelper

__all__ = [
    "AttentionType", "apply_dot_attention", "apply_recurrent_attention", "apply_regular_attention",
    "apply_soft_coverage_attention",
]  # fmt: skip

Attended = tuple[BlobReference, BlobReference, list[BlobReference]]

_MATCH = "decoder_hidden_encoder_outputs_sum"


class AttentionType(enum.IntEnum):
    Regular = 0
    Recurrent = 1
    Dot = 2
    SoftCoverage = 3


class _AttentionStep:
    """The stages that the kinds of attention share."""

    def __init__(
        self, model: ModelHelper, scope: str | None, width: int, memory: BlobLike, lengths: BlobLike | None
    ) -> None:
        self._model, self._net = model, model.net
        self._scope, self._width, self._memory, self._lengths = scope, width, memory, lengths

    def name(self, blob: str) -> str:
        return f"{self._scope}/{blob}"

    def project(self, blob: BlobLike, size: int, name: str) -> Any:
        return brew.fc(self._model, blob, self.name(name), size, self._width, axis=2)

    def query(self, blob: BlobLike, size: int, name: str = "weighted_decoder_hidden_state") -> Any:
        """Projects [1, N, size] to [N, D]."""
        projected = self.project(blob, size, name)
        return self._net.Squeeze(projected, projected, dims=[0])

    def attend_to_match(self, match: BlobReference) -> Attended:
        """Scores the sum [E, N, D] of the encoder's and the decoder's terms."""
        self._net.Tanh(match, match)
        # Softmax ignores a shift, so this bias has nothing to learn.
        scores = brew.fc(self._model, match, self.name("attention_logits"), self._width, 1, axis=2, freeze_bias=True)
        scores = self._net.Transpose(scores, self.name("attention_logits_transposed"), axes=[1, 0, 2])
        return *self.attend(scores), [match]

    def attend(self, scores: BlobReference) -> tuple[BlobReference, BlobReference]:
        """The context and the weights, from scores [N, E, 1]."""
        if self._lengths is not None:
            scores = self._net.SequenceMask([scores, self._lengths], "masked_attention_logits", mode="sequence")
        weights = brew.softmax(self._model, scores, self.name("attention_weights_3d"), axis=1)
        context = self._net.BatchMatMul([self._memory, weights], self.name("attention_weighted_encoder_context"))
        self._net.Reshape(context, [context, context + "_old_shape"], shape=[1, -1, self._width])
        return context, weights


def apply_regular_attention(
    model: ModelHelper,
    encoder_output_dim: int,
    encoder_outputs_transposed: BlobLike,
    weighted_encoder_outputs: BlobLike,
    decoder_hidden_state_t: BlobLike,
    decoder_hidden_state_dim: int,
    scope: str | None,
    encoder_lengths: BlobLike | None = None,
) -> Attended:
    """Additive attention: the score is v . tanh(weighted encoder output + W state)."""
    step = _AttentionStep(model, scope, encoder_output_dim, encoder_outputs_transposed, encoder_lengths)
    query = step.query(decoder_hidden_state_t, decoder_hidden_state_dim)
    return step.attend_to_match(model.net.Add([weighted_encoder_outputs, query], step.name(_MATCH), broadcast=1))


def apply_recurrent_attention(
    model: ModelHelper,
    encoder_output_dim: int,
    encoder_outputs_transposed: BlobLike,
    weighted_encoder_outputs: BlobLike,
    decoder_hidden_state_t: BlobLike,
    decoder_hidden_state_dim: int,
    attention_weighted_encoder_context_t_prev: BlobLike,
    scope: str | None,
    encoder_lengths: BlobLike | None = None,
) -> Attended:
    """Additive attention, with a term for the previous step's context."""
    step = _AttentionStep(model, scope, encoder_output_dim, encoder_outputs_transposed, encoder_lengths)
    terms = [
        step.query(attention_weighted_encoder_context_t_prev, encoder_output_dim, "weighted_prev_attention_context"),
        step.query(decoder_hidden_state_t, decoder_hidden_state_dim),
    ]
    query = model.net.Add(terms, step.name(f"{_MATCH}_tmp"))
    return step.attend_to_match(model.net.Add([weighted_encoder_outputs, query], step.name(_MATCH), broadcast=1))


def apply_dot_attention(
    model: ModelHelper,
    encoder_output_dim: int,
    encoder_outputs_transposed: BlobLike,
    decoder_hidden_state_t: BlobLike,
    decoder_hidden_state_dim: int,
    scope: str | None,
    encoder_lengths: BlobLike | None = None,
) -> Attended:
    """The score is encoder output . state. A state of another width is projected first."""
    step = _AttentionStep(model, scope, encoder_output_dim, encoder_outputs_transposed, encoder_lengths)
    state = decoder_hidden_state_t
    if decoder_hidden_state_dim != encoder_output_dim:
        state = step.project(state, decoder_hidden_state_dim, "weighted_decoder_hidden_state")
    column = model.net.Squeeze(state, step.name("squeezed_weighted_decoder_hidden_state"), dims=[0])
    model.net.ExpandDims(column, column, dims=[2])
    scores = model.net.BatchMatMul([encoder_outputs_transposed, column], step.name("attention_logits"), trans_a=1)
    return *step.attend(scores), []


def apply_soft_coverage_attention(
    model: ModelHelper,
    encoder_output_dim: int,
    encoder_outputs_transposed: BlobLike,
    weighted_encoder_outputs: BlobLike,
    decoder_hidden_state_t: BlobLike,
    decoder_hidden_state_dim: int,
    scope: str | None,
    encoder_lengths: BlobLike | None,
    coverage_t_prev: BlobLike,
    coverage_weights: BlobLike,
) -> tuple[BlobReference, BlobReference, list[BlobReference], BlobReference]:
    """Additive attention, with `coverage_weights` [E, N, D] scaled by the weight that each position has had so far.

    That running total, the coverage [1, N, E], is returned as a fourth result.
    """
    net, step = model.net, _AttentionStep(model, scope, encoder_output_dim, encoder_outputs_transposed, encoder_lengths)
    query = step.query(decoder_hidden_state_t, decoder_hidden_state_dim)
    plain = net.Add([weighted_encoder_outputs, query], step.name(f"{_MATCH}_tmp"), broadcast=1)
    covered = net.Squeeze(coverage_t_prev, step.name("coverage_t_prev_2d"), dims=[0])
    covered = net.Transpose(covered, step.name("coverage_t_prev_transposed"))
    history = net.Mul([coverage_weights, covered], step.name("scaled_coverage_weights"), broadcast=1, axis=0)
    context, weights, recomputable = step.attend_to_match(net.Add([plain, history], step.name(_MATCH)))
    added = net.Squeeze(weights, step.name("attention_weights_2d"), dims=[2])
    return context, weights, recomputable, net.Add([coverage_t_prev, added], step.name("coverage_t"), broadcast=1)
