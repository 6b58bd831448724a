"""What a back end is asked to plan. Every operand has been checked, and is not empty.

If the plan has a key, the mask is drawn, from the stream's `runs`. If not, it is read from `bits`, and without those it
keeps everything and scales nothing.
"""

from typing import Literal, NamedTuple, Protocol, get_args

from c2dropout.kernels.mask.layout import Layout
from c2dropout.kernels.mask.shards import WHOLE, Runs
from c2dropout.kernels.plans import Operand, Plan

ACTIVATIONS = (None, "relu", "gelu", "gelu_tanh", "silu")
GATED = ACTIVATIONS[2:]
"""Those whose derivative needs the input."""
CellKind = Literal["lstm", "gru_reset", "gru", "linear_gru", "tanh", "relu"]
CELLS: tuple[CellKind, ...] = get_args(CellKind)
FUNCTIONS = ("Add", "Relu", "Tanh", "Sigmoid", "ReluGradient", "TanhGradient", "SigmoidGradient")


class DropoutJob(NamedTuple):
    """target = source * factor, and then the rule's shift if `shifted`."""

    source: Operand
    target: Operand
    shifted: bool
    bits: Operand | None
    """With a key, it receives the mask."""
    runs: Runs = WHOLE
    layout: Layout | None = None
    """None if the tensors are one run in memory, in the order of the mask."""
    step_bytes: int = 0
    """If not 0, each time step has so many bytes of the mask, and its own key, `step_counter` blocks further on."""
    step_counter: int = 0


class MaskJob(NamedTuple):
    """`bits` receives a mask of `size` elements."""

    size: int
    bits: Operand
    runs: Runs


class FusedJob(NamedTuple):
    """Forward, target = activation(source + bias) * factor + second. Backward, source * factor * slope(second + bias).

    The operands are contiguous. The input and its gradient have one type, and the others have that type or float32.
    Backward, ReLU's slope is in the mask. Where that is false the result is 0, even for a NaN, as with torch's ReLU.
    """

    backward: bool
    source: Operand
    target: Operand
    activation: str | None = None
    bias: Operand | None = None
    second: Operand | None = None
    ratio: Operand | None = None
    """One float32 or float64 on a GPU, which replaces the rule's."""
    bits: Operand | None = None
    runs: Runs = WHOLE
    saved_bits: Operand | None = None
    """Receives the mask, less the elements that ReLU zeroes."""
    saved_key: Operand | None = None
    sums: Operand | None = None
    """Receives the sums of the target's columns, before those were rounded."""

    @property
    def width(self) -> int:
        columns = self.sums or self.bias
        return columns.size if columns else 1


class NormJob(NamedTuple):
    """Forward, total = source * factor + extra, and target is that normalised. The operands are contiguous.

    Backward, source is the gradient of the normalised result and extra that of the total. residual_grad receives
    their joint effect on the total, and target that times the factor.
    """

    source: Operand
    target: Operand
    extra: Operand | None
    total: Operand
    statistics: Operand
    """Three reals for each row, which only the back end that wrote them reads."""
    weight: Operand
    centred: bool
    ratio: Operand | None
    runs: Runs
    bias: Operand | None = None
    eps: float = 0.0
    saved_key: Operand | None = None
    residual_grad: Operand | None = None
    """Not None just in the backward pass."""
    sums: Operand | None = None
    """Receives the weight's gradient and then the bias's, unless the latter goes to `bias_sums`, of the same type."""
    bias_sums: Operand | None = None


class MaskPlace(NamedTuple):
    """Element (b, h, q, k) of attention's mask has the stream's index start + b * batch + h * head + q * keys + k."""

    start: int
    batch: int
    head: int
    first_query: int
    """If causal, query q sees the keys up to first_query + q."""


class AttentionJob(NamedTuple):
    """output = (softmax(scale * query @ key.T + mask) * factor) @ value. A row that sees no key gives zeros.

    The inputs are as in kernels/attention.py. What the kernels write is dense, with its last axis fastest.
    """

    query: Operand
    key: Operand
    value: Operand
    mask: Operand | None
    """Is added to the scores. If it is bool, False stands for minus infinity."""
    output: Operand
    statistics: Operand
    """Two floats for each query. Like the bits, they are read only by the back end that wrote them."""
    bits: Operand | None
    scale: float
    causal: bool
    place: MaskPlace
    saved_key: Operand | None


class AttentionGradients(NamedTuple):
    """The first is read, and has any strides. The others are written."""

    output: Operand
    query: Operand
    key: Operand
    value: Operand
    mask: Operand | None
    """Contiguous, with the mask's shape and type, and so summed over the axes that it is broadcast along."""


class Backend(Protocol):
    """Adds to a plan the steps that do a job on one kind of device."""

    name: str
    has_attention: bool
    """Whether it is an AttentionBackend too, on this device."""

    def dropout(self, plan: Plan, job: DropoutJob) -> None: ...
    def draw_mask(self, plan: Plan, job: MaskJob) -> None: ...
    def fused(self, plan: Plan, job: FusedJob) -> None: ...
    def norm(self, plan: Plan, job: NormJob) -> None: ...


class AttentionBackend(Protocol):
    def attention(self, plan: Plan, job: AttentionJob) -> None: ...
    def attention_backward(self, plan: Plan, job: AttentionJob, gradients: AttentionGradients) -> None: ...
