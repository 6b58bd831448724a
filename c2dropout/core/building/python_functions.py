"""The functions that Python operators call. A net holds only a token, which means nothing to another process."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from c2dropout.core.building.definitions import CreateOperator
from c2dropout.core.building.names import UniqueNames
from c2dropout.core.building.references import Blobs
from c2dropout.proto import caffe2_pb2

PYTHON_OPERATORS = ("Python", "PythonGradient")
PASS_WORKSPACE = "pass_workspace"
PROTECTED = "protected_inputs"
"""The argument with the positions of the inputs that the function must not change, since a gradient depends on them."""

Function = Callable[..., Any]
FunctionOrBuilder = Function | tuple[Function, Sequence[Any], dict[str, Any]]


class Functions(NamedTuple):
    forward: FunctionOrBuilder
    backward: FunctionOrBuilder | None


_by_token: dict[str, Functions] = {}
_tokens: dict[Hashable, str] = {}
"""So that a function which is used again takes no more memory."""
_names = UniqueNames(":")


def functions_for(token: str) -> Functions:
    if token not in _by_token:
        raise ValueError(f'no function "{token}" is registered in this process; build the operator with net.Python')
    return _by_token[token]


def built(given: FunctionOrBuilder) -> Function:
    function = given[0](*given[1], **given[2]) if isinstance(given, tuple) else given
    if not callable(function):
        raise TypeError(f"a Python operator needs a function, got {type(function).__name__}")
    return function


def _token_for(functions: Functions, stem: str) -> str:
    key: Any = functions
    try:
        hash(key)
    except TypeError:
        key = tuple(map(id, functions))
    if key not in _tokens:
        token = _names.take(stem)
        _by_token[token] = functions
        _tokens[key] = token
    return _tokens[key]


def python_arguments(
    f: FunctionOrBuilder,
    grad_f: FunctionOrBuilder | None,
    python_func_type: Function | None,
    pass_workspace: bool,
    grad_output_indices: Sequence[int] | None = None,
    grad_input_indices: Sequence[int] | None = None,
) -> dict[str, Any]:
    """Registers the functions, and returns the arguments of an operator that calls them."""
    functions = Functions(f, grad_f)
    named, *_ = [built(each[0] if isinstance(each, tuple) else each) for each in (f, f if grad_f is None else grad_f)]
    stem = getattr(named, "__name__", type(named).__name__)
    if python_func_type is not None:
        if grad_f is not None:
            raise ValueError("a Python operator takes grad_f or python_func_type, not both")
        wrapper = python_func_type(built(f))
        functions = Functions(wrapper.forward, wrapper.backward)
    return {
        "grad_output_indices": grad_output_indices or [],
        "grad_input_indices": grad_input_indices or [],
        "token": _token_for(functions, stem),
        PASS_WORKSPACE: bool(pass_workspace) or None,
    }


def CreatePythonOperator(
    f: FunctionOrBuilder,
    inputs: Blobs | None,
    outputs: Blobs | None,
    grad_f: FunctionOrBuilder | None = None,
    pass_workspace: bool = False,
    python_func_type: Function | None = None,
    **kwargs: Any,
) -> caffe2_pb2.OperatorDef:
    """The definition that `Net.Python` would add from `inputs` to `outputs`. The other arguments are as there."""
    arguments = python_arguments(f, grad_f, python_func_type, pass_workspace)
    return CreateOperator("Python", inputs, outputs, **{**arguments, **kwargs})
