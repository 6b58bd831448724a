"""Writes down the ATen calls that operators make, as lines of Python that autograd can follow.

Operators run on fake tensors of the meta device, where they use no kernel of ours and read no values. They write into
their outputs, and `torch.func.functionalize` turns that into calls that return new tensors.
"""

import concurrent.futures
import contextlib
import itertools
import math
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from c2dropout import _torch
from c2dropout._torch import aten
from c2dropout.conversion.module import GLOBALS, RESERVED
from c2dropout.conversion.script import Line, Names, Variable, members_of, needed_by, source_of
from c2dropout.core.devices import HOST
from c2dropout.core.runtime.shapes import META

_SYMBOLIC = torch.SymInt | torch.SymFloat | torch.SymBool
_BLANK = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_OVERWRITING = {"copy", "fill", "zero", "zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
"""These take only the shape of their first argument."""
_VALUES_NEEDED = "it needs the values in a tensor, and not only its shape, to know what to compute"


class _Literals(TorchFunctionMode):
    """Shows the recorder what would pass it by, such as tensors made from Python's numbers, and numbers read back."""

    def __init__(self, recorder: "Recorder") -> None:
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.tolist:
            return _listed(args[0])
        if func in (torch.tensor, torch.as_tensor) and not isinstance(args[0], Tensor):
            return self._recorder.literal(args[0], (kwargs or {}).get("dtype"))
        try:
            return func(*args, **(kwargs or {}))
        except RuntimeError:
            # Torch cannot functionalize every call that writes into a tensor, such as matmul's, but can a copy.
            others = dict(kwargs or {})
            if isinstance(out := others.pop("out", None), Tensor):
                return out.copy_(func(*args, **others))
            if (name := func.__name__).endswith("_") and hasattr(Tensor, name[:-1]):
                return args[0].copy_(getattr(Tensor, name[:-1])(*args, **others))
            raise


def _listed(tensor: Tensor) -> Any:
    return [_listed(row) for row in tensor.unbind()] if tensor.dim() else tensor.item()


def _for_real(work: Callable[[], Any]) -> Any:
    """Torch's modes belong to a thread, so in another one tensors are real."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


class Recorder:
    def __init__(self) -> None:
        self.mode = _torch.new_fake_mode()
        self.lines: list[Line] = []
        self.outermost = self.lines
        self.subject = "value"
        """The blob that new variables are named after."""
        self.names = Names()
        self._variables: dict[int, tuple[Tensor, Variable]] = {}
        self._members = set(RESERVED)
        self._examples: dict[str, int] = {}
        self._stated: list[torch.SymInt] = []

    def variable(self, fake: Tensor) -> Variable:
        if id(fake) not in self._variables:
            raise ValueError("it uses a tensor that is not one of its inputs")
        return self._variables[id(fake)][1]

    def fake(self, shape: Sequence[Any], dtype: torch.dtype, variable: Variable) -> Tensor:
        """A tensor that stands for the variable."""
        with _torch.intercepting(self.mode, lambda function, *args, **kwargs: function(*args, **kwargs)):
            return self._bind(torch.empty(tuple(shape), dtype=dtype, device=META), variable)

    def _bind(self, fake: Tensor, variable: Variable) -> Tensor:
        if id(fake) in self._variables:  # A call with nothing to do has returned its argument.
            fake = fake.clone()
        self._variables[id(fake)] = fake, variable
        return fake

    def size(self, example: int) -> torch.SymInt:
        size = _torch.symbolic_size(self.mode, f"size{len(self._examples)}", example)
        self._examples[_torch.as_python(size)] = example
        return size

    def member(self, blob: str, value: Tensor | torch.nn.Module) -> Variable:
        """Something that the module holds. It has the blob's name, as far as torch allows."""
        name = blob.replace(".", "_")
        while name in self._members:
            name += "_"
        self._members.add(name)
        variable = Variable(self.names.new(blob), varies=isinstance(value, torch.nn.Parameter | torch.nn.Module))
        variable.line = Line(f"{variable.name} = getattr(self, {name!r})", members={name: value})
        self.outermost.append(variable.line)
        return variable

    def _constant(self, data: Any, dtype: torch.dtype | None) -> Tensor:
        value = torch.tensor(data, dtype=dtype, device=HOST)
        return self.fake(value.shape, value.dtype, self.member(f"_constant_{self.names.new(self.subject)}", value))

    def literal(self, data: Any, dtype: torch.dtype | None) -> Tensor:
        if isinstance(data, _SYMBOLIC):
            return torch.full((), data, dtype=dtype, device=META)  # type: ignore[call-overload, no-any-return]
        if isinstance(data, Sequence) and any(isinstance(each, _SYMBOLIC) for each in data):
            self._stated += [each for each in data if isinstance(each, torch.SymInt)]
            return torch.cat([torch.full((1,), each, dtype=dtype, device=META) for each in data])
        return _for_real(lambda: self._constant(data, dtype)).clone()  # type: ignore[no-any-return]

    def write(self, code: str, *arguments: Any, **keywords: Any) -> Variable:
        """Adds a line that calls `code`."""
        reads: list[Variable] = []
        parts = [self.text(each, reads) for each in arguments]
        parts += [f"{name}={self.text(each, reads)}" for name, each in keywords.items()]
        variable = Variable(self.names.new(self.subject), varies=any(each.varies for each in reads))
        variable.line = Line(f"{variable.name} = {code}({', '.join(parts)})", reads)
        self.lines.append(variable.line)
        return variable

    def text(self, value: Any, reads: list[Variable]) -> str:
        """The code for a value. The variables in it are added to `reads`."""
        if isinstance(value, Tensor | Variable):
            reads.append(value if isinstance(value, Variable) else self.variable(value))
            return reads[-1].name
        if isinstance(value, list | tuple):
            return f"[{', '.join(self.text(each, reads) for each in value)}]"
        if isinstance(value, _SYMBOLIC):
            return _torch.as_python(value)
        if isinstance(value, torch.device):
            return "self._like.device"
        return "self._like.dtype" if value is torch.float32 else repr(value)

    def call(self, function: Callable[..., Sequence[Any]], *inputs: Tensor) -> list[Any]:
        """Records a function that returns a list of results, and leaves its inputs as they are.

        A result that is not a tensor comes back as None.
        """
        missing: list[bool] = []

        def run(*tensors: Tensor) -> list[Tensor]:
            with _Literals(self):
                results = function(*tensors)
            missing.extend(not isinstance(each, Tensor) for each in results)
            return [each for each in results if isinstance(each, Tensor)]

        with _torch.intercepting(self.mode, self._record):
            found = iter(torch.func.functionalize(run)(*inputs))
        return [None if is_missing else next(found) for is_missing in missing]

    def loop(
        self, body: list[Line], arguments: list[Tensor], ends: list[Tensor], states: list[Tensor], rows: list[Tensor]
    ) -> Variable:
        """Makes a function of `body`, which goes from `arguments` to `ends`, and a line that runs it at every step.

        A loop that is exported can use nothing from outside itself, so tensors and sizes come through its arguments.
        """
        reads: list[Variable] = []
        result, own = self.text(ends, reads), [self.variable(each) for each in arguments]
        needed, inner = needed_by(reads), set(body)
        used = [*reads, *(each for line in body if line in needed for each in line.reads)]
        fakes = {variable: fake for fake, variable in self._variables.values()}
        shared = [each for each in dict.fromkeys(used) if each in fakes and each.line not in inner and each not in own]
        sizes = {
            _torch.as_python(size): f"{each.name}.shape[{axis}]"
            for each in (*shared, *own)
            for axis, size in enumerate(fakes[each].shape)
        }
        starts = "".join(f"\n    {size} = {code}" for size, code in sizes.items() if size.isidentifier())
        step, stacks = self.names.new("step"), Variable(self.names.new("states"))
        head = f"def {step}({', '.join(each.name for each in (*own, *shared))}):{starts}"
        call = f"run_steps({step}, {', '.join(self.text(each, reads) for each in (states, rows, shared))})"
        stacks.line = Line(f"    return {result}\n{stacks.name} = {call}", reads, head=head, body=body)
        self.lines.append(stacks.line)
        return stacks

    @contextlib.contextmanager
    def writing_to(self, lines: list[Line]) -> Iterator[None]:
        outer, self.lines = self.lines, lines
        try:
            yield
        finally:
            self.lines = outer

    def _record(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        space, name, _ = str(function).split(".")
        if name in ("item", "_local_scalar_dense"):
            return self.number(args[0])
        if name == "_embedding_bag_forward_only":  # Torch's choice where nothing needs a gradient, as here.
            function = getattr(aten, name.removesuffix("_forward_only")).default
            if len(args) > 6 and args[6] is not None:  # The samples' weights must follow the table's type.
                args = (*args[:6], self._record(aten.type_as.default, args[6], args[0]), *args[7:])
        if name == "sort":  # Torch has no ONNX form for a stable sort, though ONNX's own is stable.
            function, kwargs = aten.sort.default, {key: kwargs[key] for key in kwargs if key != "stable"}
        if space == "prim" or name.startswith(("sym_", "is_", "promote_types", "result_type", "can_cast")):
            return function(*args, **kwargs)
        if (simpler := self._simplified(name, *args)) is not None:
            return simpler
        if name.startswith("as_strided") or torch.Tag.inplace_view in function.tags:
            raise ValueError(f"it calls {name}, which depends on how a tensor lies in memory")
        kwargs = {key: value for key, value in kwargs.items() if key not in ("generator", "pin_memory", "layout")}
        if "device" in kwargs:
            kwargs["device"] = META
        try:
            results = function(*args, **kwargs)
        except RuntimeError as error:
            if type(error).__name__ in ("DataDependentOutputException", "DynamicOutputShapeException"):
                raise ValueError(_VALUES_NEEDED) from error
            raise
        if name in _BLANK or (function.is_view and self.variable(args[0]).is_blank):
            # Zeros, since operators may fill it part by part.
            variable = self.write("torch.zeros", results.shape, dtype=results.dtype, device=META)
            variable.is_blank = True
            return self._bind(results, variable)
        variable = self.write(f"ops.{function}".removesuffix(".from"), *args, **kwargs)  # That is a keyword.
        is_random = torch.Tag.nondeterministic_seeded in function.tags
        assert variable.line is not None
        if any(each.is_blank for each in variable.line.reads[name in _OVERWRITING or is_random or "scatter" in name :]):
            raise ValueError(_VALUES_NEEDED)
        variable.varies |= is_random
        if isinstance(results, Tensor):
            return self._bind(results, variable)
        for position, result in enumerate(results):
            self._bind(result, self.write("operator.getitem", variable, position))
        return results

    def _simplified(self, name: str, *args: Any) -> Tensor | None:
        """Replaces the calls that only serve memory, and those with a poor gradient or a poor form in ONNX."""
        if not args or not isinstance(x := args[0], Tensor):
            return None
        if name in ("clone", "alias", "lift_fresh", "lift_fresh_copy"):
            return self._bind(x.clone(memory_format=torch.contiguous_format), self.variable(x))
        if name in ("view", "_unsafe_view") and not isinstance(args[1], torch.dtype) and not self.variable(x).is_blank:
            if str(tuple(x.shape)) == str(tuple(args[1])):  # Comparing the sizes themselves would be an assumption.
                return self._simplified("clone", x)
            return self._bind(x.reshape(args[1]), self.write("torch.reshape", x, args[1]))
        if name == "copy":
            source = args[1] if args[1].dtype is x.dtype else self._record(aten.to.dtype, args[1], x.dtype)
            if str(source.shape) != str(x.shape):
                source = self._record(aten.expand.default, source, x.shape)
            return self._simplified("clone", source)
        if name == "clamp_min" and type(args[1]) is int and args[1] == 0:
            return self._record(aten.relu.default, x)  # type: ignore[no-any-return]
        if name == "lerp" and isinstance(args[2], Tensor):  # Under autocast its operands' types differ.
            change = self._record(aten.mul.Tensor, args[2], self._record(aten.sub.Tensor, args[1], x))
            return self._record(aten.add.Tensor, x, change)  # type: ignore[no-any-return]
        if name in ("_softmax", "_log_softmax"):
            return self._bind(torch.empty_like(x), self.write(f"torch.{name[1:]}", x, args[1]))
        if (
            name == "slice_scatter"
            and len(args) == 5
            and all(type(each) is int for each in (*args[2:], x.shape[args[2]]))
        ):
            axis, size = args[2], x.shape[args[2]]
            start, end, _ = slice(*args[3:]).indices(size)
            before, after = (
                self._record(aten.slice.Tensor, x, axis, *ends) for ends in ((0, start), (max(start, end), size))
            )
            parts = [part for part in (before, args[1], after) if part is args[1] or part.shape[axis]]
            return self._bind(torch.empty_like(x), self.write("torch.cat", parts, axis))
        if name == "select_scatter" and str(x.shape[args[2]]) == "1":
            return self._simplified("clone", self._record(aten.unsqueeze.default, args[1], args[2]))
        return None

    def number(self, fake: Tensor) -> Any:
        """The one element of a tensor that holds a constant, or sizes of other tensors."""
        if (variable := self.variable(fake)).varies or variable.is_blank:
            raise ValueError(_VALUES_NEEDED)
        needed, lines = needed_by([variable]), [*self.outermost, *(self.lines * (self.lines is not self.outermost))]
        code = "\n".join(source_of(lines, needed, [variable]))
        # Which size it is shows in what it comes to for small and large sizes, in several proportions.
        ranks = {size: rank for rank, size in enumerate(sorted(set(self._examples.values())), 1)}
        choices = [
            {name: scale * size + step * ranks[size] + 1 for name, size in self._examples.items()}
            for scale, step in ((0, 0), (0, 1), (1, 0), (9, 1))
        ]

        def values() -> list[Any]:
            holder = types.SimpleNamespace(_like=torch.empty(0, dtype=torch.float32), **members_of(lines, needed))
            scopes = [{**GLOBALS, **sizes, "self": holder} for sizes in choices]
            for scope in scopes:
                exec(code, scope)
            return [scope[variable.name].item() for scope in scopes]

        found = _for_real(values)
        for candidate in (found[0], *self._stated, *map(math.prod, itertools.combinations(self._stated, 2))):
            if [eval(self.text(candidate, []), {**GLOBALS, **sizes}) for sizes in choices] == found:
                return candidate
        raise ValueError(_VALUES_NEEDED)
