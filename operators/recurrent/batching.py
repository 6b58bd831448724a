"""Finds the terms of the parameters' gradients in a backward step net, and those that can wait until the loop ends.

Summed over time, a product of two values that change at each step is one product of their histories.
"""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from c2dropout.core import Arguments, registry
from c2dropout.core.passes.dataflow import Dataflow
from c2dropout.operators.common import canonical_axis
from c2dropout.operators.recurrent.hoisting import shows_its_dataflow
from c2dropout.operators.recurrent.layout import Layout
from c2dropout.proto import caffe2_pb2, copy_of


@dataclass
class Product:
    """A MatMul, a BatchMatMul, or the part of an FCGradient that makes the gradients of its parameters."""

    op: caffe2_pb2.OperatorDef
    targets: dict[int, int] = field(default_factory=dict)
    """By output, the position among the inputs of the parameter whose gradient that is a term of."""

    @property
    def factors(self) -> list[str]:
        return [self.op.input[0], self.op.input[2 if self.op.type == "FCGradient" else 1]]

    def sums(self, shared: dict[str, Tensor], first: Tensor, second: Tensor) -> list[Tensor]:
        """Its outputs summed over time, from the two factors with time as a new first axis."""
        args = Arguments(self.op.arg)
        if self.op.type == "FCGradient":
            shape, axis = shared[self.op.input[1]].shape, args.int("axis_w", 1)
            count = math.prod(first.shape[: 1 + canonical_axis(args.int("axis", 1), first.dim() - 1)])
            grads = second.reshape(count, math.prod(shape[:axis]))
            return [grads.t() @ first.reshape(count, math.prod(shape[axis:])), grads.sum(0)]
        factors = []
        for stack, letter in ((first, "a"), (second, "b")):
            matrices = stack
            if self.op.type == "MatMul":
                axis = 1 + canonical_axis(args.int(f"axis_{letter}", 1), stack.dim() - 1)
                matrices = stack.reshape(len(stack), math.prod(stack.shape[1:axis]), math.prod(stack.shape[axis:]))
            factors.append(matrices.mT if args.bool(f"trans_{letter}", False) else matrices)
        return [torch.einsum("t...mk,t...kn->...mn", *factors)]


class Terms:
    def __init__(self, layout: Layout) -> None:
        self.net = net = copy_of(layout.backward_net)
        """The backward net, in which an FCGradient that waits has become one for its input alone."""
        self.skipped: set[int] = set()
        """The positions of the operators that need not run."""
        self.added: list[tuple[int, str, int]] = []
        """A position, a blob that is a term just before the operator there, and its parameter's position."""
        self.products: dict[int, Product] = {}
        """By position. Their factors must be saved there."""

        mentioned = {name for op in net.op for name in (*op.input, *op.output)}
        self._shared = set(layout.inputs) - {name for op in net.op for name in op.output}
        links = [link.internal for link in layout.backward_links]
        self._results = [*links, *layout.params.values()]
        self._flow = Dataflow(net, ()) if shows_its_dataflow(net) else None
        for parameter, name in layout.params.items():
            if name in mentioned:  # A gradient that the backward net never mentions is zero.
                self._follow(name, len(net.op), parameter)
        for position, product in list(self.products.items()):
            self._settle(position, product)

    def _uses(self, name: str, writer: int) -> int:
        assert self._flow is not None
        is_last = self._flow.next_write(name, writer) is None
        outlives = self._flow.outlives_the_run(name, writer) is not None and name not in self.net.external_output
        return len(self._flow.readers(name, writer)) + is_last * self._results.count(name) + outlives

    def _follow(self, name: str, reader: int, parameter: int) -> None:
        writer = self._flow.writer(name, reader) if self._flow else None
        op = self.net.op[writer] if writer is not None and self._uses(name, writer) == 1 else None
        op = op if op is not None and registry.runs_built_in(op) else None
        if writer is not None and op is not None and op.type == "Sum":
            self.skipped.add(writer)
            for term in op.input:
                self._follow(term, writer, parameter)
        elif writer is not None and op is not None and self._can_wait(op, output := list(op.output).index(name)):
            self.products.setdefault(writer, Product(copy_of(op))).targets[output] = parameter
        else:
            self.added.append((reader, name, parameter))

    def _can_wait(self, op: caffe2_pb2.OperatorDef, output: int) -> bool:
        if op.type == "FCGradient":
            is_product = output < 2 and len(op.input) == 3 and op.input[1] in self._shared
        else:
            is_product = op.type in ("MatMul", "BatchMatMul") and op.is_gradient_op and len(op.input) > 1
        return is_product and self._shared.isdisjoint(Product(op).factors)

    def _settle(self, position: int, product: Product) -> None:
        """An FCGradient can wait only if nothing in the loop needs the gradient of either parameter."""
        op = self.net.op[position]
        others = [name for output, name in enumerate(op.output[:2]) if output not in product.targets]
        if any(self._uses(name, position) for name in others):
            self.added += [(position + 1, op.output[output], target) for output, target in product.targets.items()]
            del self.products[position]
        elif len(op.output) == 3:
            op.type, op.output[:] = "_FCInputGradient", op.output[2:]
        else:
            self.skipped.add(position)
