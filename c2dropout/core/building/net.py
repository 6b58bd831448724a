"""Net: builds a NetDef, one operator at a time."""

import functools
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from c2dropout.core import registry
from c2dropout.core.arguments import MakeArgument
from c2dropout.core.autodiff.backward import GradientMap, Targets, backward_pass
from c2dropout.core.building.definitions import CreateOperator, free_blobs
from c2dropout.core.building.names import BlobIndex, UniqueNames
from c2dropout.core.building.python_functions import Function, FunctionOrBuilder, python_arguments
from c2dropout.core.building.references import (
    BlobLike,
    BlobReference,
    Blobs,
    GradientSlice,
    ScopedName,
    as_list,
    blob_name,
)
from c2dropout.core.building.versions import get_op_ids_in_path, get_ssa
from c2dropout.core.errors import suggestion
from c2dropout.core.passes.dataflow import editable_inner_nets
from c2dropout.proto import as_message, caffe2_pb2, copy_of

_CONSTANT_FILLS = {"int32": "Int", "int64": "Int64", "bool": "Bool"}

_net_names = UniqueNames("_")


class Net:
    """Every registered operator is a method: `net.Relu(inputs, outputs, **arguments)` adds one.

    `outputs` may be a count, or left out for one, to have names made up. The call returns a BlobReference, or a
    tuple of them for several outputs. No two nets in a process get the same name: a repeat gains a number.
    """

    def __init__(self, name_or_proto: str | caffe2_pb2.NetDef, inplace: bool = False) -> None:
        if isinstance(name_or_proto, str):
            self._net = caffe2_pb2.NetDef(name=name_or_proto)
        else:
            given = as_message(name_or_proto, caffe2_pb2.NetDef)
            self._net = given if inplace else copy_of(given)
        self._net.name = _net_names.take(self._net.name or "net")
        self._index = BlobIndex()
        self._reserved: set[str] = set()
        self._blob_count = 0
        self._callers: dict[int, tuple[str, int, str]] = {}

    def Name(self) -> str:
        """The name under which the workspace knows this net."""
        return str(self._net.name)

    def __str__(self) -> str:
        return self.Name()

    def Proto(self) -> caffe2_pb2.NetDef:
        """The NetDef itself, which the caller may edit."""
        self._index = BlobIndex()
        return self._net

    # Operators

    def __getattr__(self, operator_type: str) -> Callable[..., Any]:
        if operator_type.startswith("_"):
            raise AttributeError(operator_type)
        if not registry.IsOperator(operator_type):
            hint = suggestion(operator_type, dir(self))
            raise AttributeError(f"{operator_type} is not a registered operator or a method of Net{hint}")
        return functools.partial(self._add_operator, operator_type)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *registry.operator_types()]

    def _add_operator(
        self, operator_type: str, inputs: Blobs | None, outputs: Blobs | int | None = None, **kwargs: Any
    ) -> Any:
        if outputs is None:
            outputs = self.NextName(operator_type)
        elif isinstance(outputs, int):
            outputs = [self.NextName(operator_type, position) for position in range(outputs)]
        definition = CreateOperator(operator_type, inputs, outputs, **kwargs)
        defined = self._blobs().defined
        self._net.external_input.extend(name for name in dict.fromkeys(definition.input) if name not in defined)
        caller = sys._getframe(1)
        self._callers[len(self._net.op)] = caller.f_code.co_filename, caller.f_lineno, caller.f_code.co_name
        self._net.op.append(definition)
        references = tuple(BlobReference(name, self) for name in definition.output)
        return references[0] if len(references) == 1 else references or None

    def Python(
        self,
        f: FunctionOrBuilder,
        grad_f: FunctionOrBuilder | None = None,
        python_func_type: Function | None = None,
        pass_workspace: bool = False,
        grad_output_indices: Sequence[int] | None = None,
        grad_input_indices: Sequence[int] | None = None,
    ) -> Callable[..., Any]:
        """Returns a function that adds an operator, as in `net.Python(f)(inputs, outputs)`.

        Args:
            f: Each run calls `f(inputs, outputs)`. A `(builder, args, kwargs)` tuple makes `f` for each created net.
            grad_f: Reads the inputs, the outputs and the outputs' gradients, and writes the inputs' gradients.
            python_func_type: Wraps `f` in an object with `forward` and `backward`, in place of `grad_f`.
            pass_workspace: Gives both functions the `workspace.Workspace` as a third argument.
            grad_output_indices, grad_input_indices: The only gradients that `grad_f` reads, and writes.
        """
        given = python_arguments(f, grad_f, python_func_type, pass_workspace, grad_output_indices, grad_input_indices)
        return functools.partial(self._add_operator, "Python", **given)

    def PopulateProtoWithFileName(self) -> None:
        """Names each operator after the call that added it, as `file:line:function`."""
        for position, definition in enumerate(self._net.op):
            if position in self._callers:
                definition.name = "{}:{}:{}".format(*self._callers[position])

    def extend_ops(self, new_ops: Iterable[caffe2_pb2.OperatorDef]) -> None:
        """Appends copies of these definitions. No scope applies, and no input is declared."""
        self._net.op.extend(as_message(definition, caffe2_pb2.OperatorDef) for definition in new_ops)

    def AddGradientOperators(self, ys: Targets, skip: int = 0) -> GradientMap:
        """Appends the backward pass, and returns a dict from each blob to its gradient.

        Args:
            ys: The blobs to differentiate, or a mapping from each to the blob that holds its gradient.
            skip: How many operators at the start of the net to leave out.

        Raises:
            OperatorError: If an operator has no gradient, or a blob that a gradient needs is overwritten.
        """
        operators, gradients = backward_pass(self._net.op[skip:], ys, self.Name(), skip)
        self.extend_ops(operators)
        return gradients

    def DeduplicateGradientSlices(self, g: GradientSlice, aggregator: str = "sum") -> GradientSlice:
        """A sparse gradient with each row once: the sum or the mean of its slices."""
        if aggregator.lower() not in ("sum", "mean"):
            raise ValueError(f'the aggregator must be "sum" or "mean", got {aggregator!r}')
        rows, positions = self.Unique([g.indices], 2, engine="SparseHash")
        return GradientSlice(rows, getattr(self, f"UnsortedSegment{aggregator.title()}")([g.values, positions], 1))

    def Const(self, array: Any, blob_out: BlobLike | None = None, dtype: Any = None) -> BlobReference:
        """A blob that holds `array`. Floating-point values become float32."""
        values = np.asarray(array, dtype=dtype)
        fill = getattr(self, f"GivenTensor{_CONSTANT_FILLS.get(values.dtype.name, '')}Fill")
        blob: BlobReference = fill([], 1 if blob_out is None else blob_out, shape=values.shape, values=values)
        return blob

    def AddArgument(self, arg_name: str, arg_value: Any) -> None:
        """Adds an argument to the net itself, and not to an operator."""
        self._net.arg.append(MakeArgument(arg_name, arg_value))

    def RunAllOnGPU(self, gpu_id: int = 0, use_cudnn: bool = False) -> None:
        """Moves every operator that names no device of its own. The net keeps its random seed."""
        self._net.device_option.device_type = caffe2_pb2.CUDA
        self._net.device_option.device_id = gpu_id
        if use_cudnn:
            for definition in self._net.op:
                definition.engine = "CUDNN"

    def set_rand_seed(self, seed: int = 100, sequence_seed: bool = True, seed_on_op_def: bool = False) -> None:
        """Seeds each present operator with `seed` plus its position, or without `sequence_seed` the net as a whole."""
        if seed_on_op_def:
            raise ValueError("seed_on_op_def is not supported; operators already derive their seeds from their names")
        if not sequence_seed:
            self._net.device_option.random_seed = seed
            return
        for position, definition in enumerate(self._net.op):
            definition.device_option.random_seed = seed + position

    # Blobs

    def _blobs(self) -> BlobIndex:
        self._index.update(self._net)
        return self._index

    def BlobIsDefined(self, blob: BlobLike) -> bool:
        """Whether the blob is an external input, or some operator's output."""
        return blob_name(blob) in self._blobs().defined

    def UsesBlob(self, blob: BlobLike) -> bool:
        """Whether the blob is an external input, or some operator's input."""
        name = blob_name(blob)
        return self.is_external_input(name) or any(name in definition.input for definition in self._net.op)

    def UsedBlobNames(self) -> set[str]:
        """Every blob that the net declares, reads or writes."""
        read = (name for definition in self._net.op for name in definition.input)
        return {*self._blobs().defined, *read, *self._net.external_output}

    def GetBlobRef(self, blob_name: BlobLike) -> BlobReference:
        """A reference to a blob that the net defines. Raises KeyError for any other."""
        if not self.BlobIsDefined(blob_name):
            raise KeyError(
                f'net "{self}" has no blob "{blob_name!s}"{suggestion(str(blob_name), self._blobs().defined)}'
            )
        return BlobReference(blob_name, self)

    def NextName(self, prefix: str | None = None, output_id: int | None = None) -> str:
        """A name, not yet scoped, that no blob of this net has."""
        if not prefix:
            self._blob_count += 1
            return f"{self}_blob_{self._blob_count - 1}"
        index, suffix = self._blobs(), "" if output_id is None else f":{output_id}"

        def name(n: int) -> str:
            return f"{self}/{prefix}{f'_{n + 1}' if n else ''}{suffix}"

        return name(index.first_free((ScopedName(prefix), name(0)), lambda n: ScopedName(name(n)) in index.defined))

    def NextBlob(self, prefix: BlobLike = "unnamed") -> BlobReference:
        """A new blob with this name, or one like it if that is taken. No scope applies."""
        index, stem = self._blobs(), blob_name(prefix)

        def name(n: int) -> str:
            return f"{stem}_auto_{n - 1}" if n else stem

        free = name(index.first_free(stem, lambda n: name(n) in index.defined or name(n) in self._reserved))
        self._reserved.add(free)
        return BlobReference(free, self)

    def NextScopedBlob(self, prefix: str = "unnamed") -> BlobReference:
        """As `NextBlob`, within the current name scope."""
        return self.NextBlob(ScopedName(prefix))

    def AddExternalInput(self, *inputs: Blobs) -> Any:
        """Declares blobs that the net expects to exist. Returns a reference, or a list of them for several."""
        names = [blob_name(blob) for given in inputs for blob in as_list(given)]
        self._net.external_input.extend([name for name in dict.fromkeys(names) if not self.is_external_input(name)])
        references = [BlobReference(name, self) for name in names]
        return references[0] if len(references) == 1 else references

    def AddExternalOutput(self, *outputs: BlobLike) -> None:
        """Declares blobs as the net's results. It must define them already."""
        names = [str(self.GetBlobRef(blob)) for blob in outputs]
        self._net.external_output.extend([name for name in dict.fromkeys(names) if name not in self._blobs().outputs])

    def AddScopedExternalInputs(self, *inputs: str) -> Any:
        """As `AddExternalInput`, within the current name scope."""
        return self.AddExternalInput(*map(ScopedName, inputs))

    def AddScopedExternalOutputs(self, *outputs: str) -> None:
        """As `AddExternalOutput`, within the current name scope."""
        self.AddExternalOutput(*map(ScopedName, outputs))

    AddExternalInputs = AddExternalInput
    AddExternalOutputs = AddExternalOutput

    def is_external_input(self, blob: BlobLike) -> bool:
        """Whether the net declares this blob as an input."""
        return blob_name(blob) in self._blobs().inputs

    @property
    def external_inputs(self) -> list[BlobReference]:
        return [BlobReference(name, self) for name in self._net.external_input]

    @property
    def external_outputs(self) -> list[BlobReference]:
        return [BlobReference(name, self) for name in self._net.external_output]

    # Whole nets

    def AppendNet(self, net: "Net", device_option: caffe2_pb2.DeviceOption | None = None) -> "Net":
        """Adds another net's operators after these, on `device_option` if given. Returns this net."""
        other = copy_of(net._net)
        self.AddExternalInput(*(name for name in other.external_input if not self.BlobIsDefined(name)))
        if device_option is not None:
            for definition in other.op:
                definition.device_option.CopyFrom(as_message(device_option, caffe2_pb2.DeviceOption))
        self.extend_ops(other.op)
        self.AddExternalOutput(*other.external_output)
        return self

    def Clone(
        self,
        name: str,
        blob_remap: Mapping[Any, BlobLike] | None = None,
        op_id_mask: Sequence[int] | None = None,
        remap_funcs: Mapping[str, Callable[..., object]] | None = None,
        keep_schema: bool = True,
        update_external_list: bool = False,
    ) -> "Net":
        """A copy with blobs renamed by `blob_remap`, and only the operators at the positions in `op_id_mask`.

        Args:
            remap_funcs: By operator type, a function that edits each copy. It gets the copy, `name/` and `blob_remap`.
            keep_schema: Has no effect, since nets have no schemas here.
            update_external_list: Declares just the blobs that the copy needs, and those that it writes and never reads.
        """
        renames = {blob_name(old): blob_name(new) for old, new in (blob_remap or {}).items()}
        clone = copy_of(self._net)
        clone.name = name
        if op_id_mask is not None:
            del clone.op[:]
            clone.op.extend(self._net.op[position] for position in op_id_mask)
        _rename(clone, renames)
        for op in clone.op:
            if remap_funcs and op.type in remap_funcs:
                remap_funcs[op.type](op, name and f"{name}/", renames)
        if update_external_list:
            ssa = get_ssa(clone)[0]
            used = {blob for read, _ in ssa for blob, version in read if version}
            clone.external_input[:] = free_blobs(clone)
            clone.external_output[:] = dict.fromkeys(blob for op in clone.op for blob in op.output if blob not in used)
        return Net(clone, inplace=True)

    def ClonePartial(
        self, name: str, inputs: Any, outputs: Iterable[BlobLike], remap_funcs: Any = None
    ) -> tuple["Net", list[BlobReference]]:
        """A copy of the operators that lead from `inputs` to `outputs`, and its outputs. New blobs start with `name/`.

        Args:
            inputs: A list of blobs, or a dict or a list of pairs that gives each a new name.
            remap_funcs: As in `Clone`.
        Raises:
            ValueError: If an operator that is needed also leads to one of the inputs.
        """
        pairs = inputs.items() if isinstance(inputs, Mapping) else inputs
        given = dict(map(blob_name, each if isinstance(each, tuple) else (each, each)) for each in pairs)  # type: ignore[arg-type, var-annotated]
        wanted = [str(self.GetBlobRef(blob)) for blob in outputs]
        ssa, versions = get_ssa(self._net, dict.fromkeys(given, 0))
        positions = get_op_ids_in_path(ssa, versions, given, wanted)
        if both := set(positions).intersection(get_op_ids_in_path(ssa, versions, (), given)):
            raise ValueError(f"ClonePartial: the outputs need operator {min(both)}, which comes before the inputs")
        needed = {blob: blob for at in positions for blob, version in ssa[at][0] if not version and blob not in given}
        renames = {blob: f"{name}/{blob}" if name else blob for blob in versions} | needed | given
        clone = self.Clone(name, renames, positions, remap_funcs)
        clone.Proto().external_input[:] = dict.fromkeys([*given.values(), *needed])
        clone.Proto().external_output[:] = [renames[blob] for blob in wanted]
        return clone, clone.external_outputs


def _rename(net: caffe2_pb2.NetDef, renames: Mapping[str, str]) -> None:
    lists = [names for op in net.op for names in (op.input, op.output, op.control_input)]
    for names in (net.external_input, net.external_output, *lists):
        names[:] = [renames.get(old, old) for old in names]
    # An operator with step nets names their blobs in its arguments too, and their gradients by a suffix.
    inner = {**{f"{old}_grad": f"{new}_grad" for old, new in renames.items()}, **renames}
    encoded = {old.encode(): new.encode() for old, new in inner.items()}
    for op in net.op:
        step_nets = editable_inner_nets(op)
        for argument in op.arg if step_nets else ():
            argument.strings[:] = [encoded.get(old, old) for old in argument.strings]
            if argument.s in encoded:
                argument.s = encoded[argument.s]
        for step_net in step_nets:
            _rename(step_net, inner)


def as_net_definition(net: Net | caffe2_pb2.NetDef | bytes) -> caffe2_pb2.NetDef:
    return net._net if isinstance(net, Net) else as_message(net, caffe2_pb2.NetDef)
