"""Fake tensors with symbolic sizes, the ATen calls that are made on them, and loops that torch.export can keep."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from c2dropout._torch.missing import private

_FEATURE = "to_torch()"


@private("torch._subclasses.fake_tensor.FakeTensorMode", feature=_FEATURE)
def new_fake_mode() -> Any:
    """Its tensors have no values. A result whose shape would depend on values raises."""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    sizes = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False, duck_shape=False)
    return FakeTensorMode(shape_env=sizes, static_shapes=True)


@private("torch._dynamo.source.ConstantSource", feature=_FEATURE)
def symbolic_size(mode: Any, name: str, example: int) -> torch.SymInt:
    """Code that branches on it takes the example's way, and adds to `assumptions`. It counts as at least 2."""
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    source = ConstantSource(name)
    symbol = mode.shape_env.create_symbol(example, source, DimDynamic.DYNAMIC)
    return mode.shape_env.create_symintnode(symbol, hint=example, source=source)  # type: ignore[no-any-return]


@private("torch.utils._sympy.printers.PythonPrinter", feature=_FEATURE)
def as_python(number: Any) -> str:
    """A symbolic number or an assumption, as Python code that may use `math` and `torch`."""
    from torch.utils._sympy.printers import PythonPrinter

    return str(PythonPrinter().doprint(number.node.expr if hasattr(number, "node") else number))


def assumptions(mode: Any) -> list[str]:
    """What has been taken to hold of the symbolic sizes, as Python code.

    That two sizes differ is left out: code tests for equal sizes to take a short cut, and the long way serves both.
    """
    return [as_python(guard.expr) for guard in mode.shape_env.guards if getattr(guard.expr, "rel_op", None) != "!="]


@private(
    "torch.utils._python_dispatch.TorchDispatchMode",
    "torch._dispatch.python.enable_python_dispatcher",
    feature=_FEATURE,
)
def intercepting(mode: Any, handle: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Within it tensors are fake, and each ATen call is replaced by `handle(operator, *arguments, **keywords)`."""
    from torch._dispatch.python import enable_python_dispatcher
    from torch.utils._python_dispatch import TorchDispatchMode

    class Interceptor(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return handle(func, *args, **(kwargs or {}))

    @contextlib.contextmanager
    def entered() -> Iterator[None]:
        # It logs each error that it raises.
        log = logging.getLogger("torch._subclasses.fake_tensor")
        was_disabled, log.disabled = log.disabled, True
        try:
            with mode, enable_python_dispatcher(), Interceptor():  # type: ignore[no-untyped-call]
                yield
        finally:
            log.disabled = was_disabled

    return entered()


@private("torch._higher_order_ops.scan.scan_op", feature="exporting a recurrent net")
def scan(step: Callable[..., list[Tensor]], states: list[Tensor], sequences: list[Tensor], shared: list[Tensor]) -> Any:
    """`step(*states, *rows, *shared)` gives new states, then results. This returns the last states, then the stacks."""
    from torch._higher_order_ops.scan import scan_op

    return scan_op(step, states, sequences, tuple(shared))
