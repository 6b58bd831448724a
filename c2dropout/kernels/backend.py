"""What the kernels of one kind of device must offer."""

from typing import Any, Protocol

from torch import Tensor

from c2dropout.kernels._native import Shortcut
from c2dropout.kernels.jobs import FusedJob, NormJob
from c2dropout.kernels.layout import Layout
from c2dropout.kernels.rules import Rule
from c2dropout.kernels.shards import Runs


class Backend(Protocol):
    """Applies a rule to checked, non-empty tensors.

    With a key it draws the mask, from the stream's `runs`, and packs it into `bits` if given. Without, it reads `bits`.
    """

    name: str

    @property
    def shortcut(self) -> Shortcut | None:
        """Checks and runs the commonest calls by itself."""

    def run(self, x: Tensor, y: Tensor, rule: Rule, key: Any, bits: Tensor | None, runs: Runs) -> None:
        """For tensors that are one run in memory, in the order of the mask."""

    def run_strided(
        self, x: Tensor, y: Tensor, layout: Layout, rule: Rule, key: Any, bits: Tensor | None, runs: Runs
    ) -> None: ...

    def run_fused(self, job: FusedJob) -> Tensor | None:
        """Returns parts of the column sums, if they were asked for, as rows of the job's width."""

    def run_norm(self, job: NormJob) -> Tensor | None:
        """Backward, it returns parts of the gradients of the weight and the bias, with shape [parts, 2, width]."""
