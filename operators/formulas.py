"""Registers an operator that is a plain function of tensors, and its gradient, as one row of a table."""

import functools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from c2dropout.core import Gradient, Operator, Run, register_operator, registry
from c2dropout.operators.common import check_alike, check_floating, gradient_rule, read_integers

Function = Callable[..., Any]
Setting = tuple[Any, str]
"""An argument's default and its meaning. A type in place of the default makes the argument required."""
_GETTERS = {bool: "bool", int: "int", float: "float", str: "string", tuple: "ints", list: "floats"}


def _listed(results: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return (results,) if isinstance(results, Tensor) else results


def _engine(
    function: Function, check: Function | None, settings: Mapping[str, Setting], sizes: Collection[int] = ()
) -> Callable[[Operator], Run]:
    def engine(op: Operator) -> Run:
        values = {}
        for name, (default, _) in settings.items():
            kind, *fallback = (default,) if isinstance(default, type) else (type(default), default)
            values[name] = getattr(op.args, _GETTERS[kind])(name, *fallback)

        def run(*inputs: Tensor) -> None:
            if check is not None:
                check(*inputs)
            operands = [read_integers(op, x, f"input {i}") if i in sizes else x for i, x in enumerate(inputs)]
            results = _listed(function(*operands, **values))
            if len(results) < len(op.outputs):
                raise ValueError(f"has {len(op.outputs)} outputs, but these inputs give only {len(results)}")
            # A copy keeps the output's memory from run to run, and with it the steps of the operators that read it.
            for output, result in zip(op.outputs, results, strict=False):
                output.copy(result)

        return run

    return engine


def _by_autograd(function: Function, reads: list[str], writes: str) -> Function:
    """The gradient operator's function, which runs `function` again."""

    def gradient(*blobs: Tensor, **values: Any) -> tuple[Tensor, ...]:
        roles = [word[0] for word in reads for _ in range(1 + (word == "X") * (len(blobs) - len(reads)))]
        with torch.inference_mode(False), torch.enable_grad():
            usable = [blob.clone() if blob.is_inference() else blob.detach() for blob in blobs]
            inputs, slopes = ([x for x, role in zip(usable, roles, strict=True) if role == each] for each in "Xd")
            wanted = [inputs[int(position)] for position in re.findall(r"\d", writes)] or inputs
            for x in wanted:
                x.requires_grad_()
            results = _listed(function(*inputs, **values))[: len(slopes)]
            return torch.autograd.grad(results, wanted, slopes, materialize_grads=True)

    return gradient


def formula(
    name: str,
    function: Function,
    signature: str | None = None,
    gradient: Function | None = None,
    *,
    arguments: Mapping[str, Setting] = {},
    check: Function | None = None,
    sizes: Collection[int] = (),
    **schema: Any,
) -> None:
    """Registers `name`, whose result or results are `function(*inputs, **arguments)`. It may run in place.

    Args:
        signature: What `<name>Gradient` reads and writes, as `gradient_rule` takes it. "-> dX" may be left out.
        gradient: That operator's function, which gets the arguments too. By default autograd works it out, and then
            the signature must name every input, in order.
        arguments: The default's type is the argument's. A tuple stands for integers, and a list for floats.
        check: Is called with the inputs of either operator, and raises if they do not fit.
        sizes: The positions of inputs that describe a shape, which `function` gets as lists of integers.
        schema: Options of `register_operator`. By default there is one input and one output.
    """
    meanings = {key: meaning for key, (_, meaning) in arguments.items()}
    schema = {"inputs": 1, "outputs": 1, "any_device": sizes, "in_place": True, **schema}
    register_operator(name, arguments=meanings, **schema)(_engine(function, check, arguments, sizes))
    if signature is None:
        return
    reads, _, writes = signature.partition("->")
    least, most = (schema["inputs"],) * 2 if isinstance(schema["inputs"], int) else schema["inputs"]
    words = reads.replace(",", " ").split()
    count = len(words) + words.count("X") * (least - 1)
    register_operator(
        f"{name}Gradient",
        inputs=(count, None) if "X" in words and most != least else count,
        outputs=writes.count("dX") or (least, most),
        arguments=meanings,
        in_place=True,
    )(_engine(gradient or _by_autograd(function, words, writes), check, arguments))
    gradient_rule(name, f"{name}Gradient", f"{reads} -> {writes or 'dX'}")
    if any(word.startswith("X") for word in words):
        entry = registry.entry(name)
        entry.gradient = functools.partial(_unless_overwritten, entry.gradient)


def _unless_overwritten(rule: Any, g: Gradient) -> None:
    for position in range(len(g.inputs)):
        g.input_value(position)
    rule(g)


def check_floats_alike(*inputs: Tensor) -> None:
    check_floating(inputs[0])
    check_alike(inputs)


elementwise = functools.partial(formula, check=check_floats_alike)
"""For a function of floating-point tensors that all have one shape."""
