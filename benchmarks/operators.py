"""The Dropout and DropoutGrad operators, each alone in a created net, with a mask of one bit per element.

"copy" is Tensor.copy_ into existing memory. "torch" is F.dropout or its backward, which allocate their outputs.
"""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from benchmarks.original import device_option
from benchmarks.timing import OURS, Comparison, Options, P, Work, dtype_name, race
from c2dropout import core, workspace
from c2dropout.kernels.backends import cudnn
from c2dropout.kernels.backends.cudnn import library
from c2dropout.kernels.mask import packing


def _nets(x: Tensor, engine: str = "DEFAULT") -> tuple[Work, Work]:
    """Runs of a forward net and of a backward net."""
    workspace.ResetWorkspace()
    workspace.feed_tensor("x", x)
    forward, backward = core.Net("forward"), core.Net("backward")
    with core.DeviceScope(device_option(x.device)):
        forward.Dropout("x", ["y", "mask"], ratio=P, is_test=False, engine=engine)
        backward.DropoutGrad(["x", "mask"], "dx", ratio=P, engine=engine)
    for net in (forward, backward):
        workspace.CreateNet(net)
        workspace.RunNet(net)
        if workspace.engines_used(net)[0].engine != engine:
            raise RuntimeError(f"the {engine} engine did not run")
    return functools.partial(workspace.RunNet, forward), functools.partial(workspace.RunNet, backward)


def _torch_peers(x: Tensor) -> tuple[dict[str, Work], dict[str, Work]]:
    y, mask = torch.native_dropout(x, P, True)
    copy = functools.partial(y.copy_, x)
    return (
        {"copy": copy, "torch": lambda: torch.nn.functional.dropout(x, P)},
        {"copy": copy, "torch": lambda: torch.ops.aten.native_dropout_backward(x, mask, 1 / (1 - P))},
    )


def _onnx_runtime(x: Tensor) -> Work:
    import onnx
    import onnxruntime

    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 13]> dropout (float[N] x) => (float[N] y, bool[N] mask) {'
        f"ratio = Constant<value = float {{{P}}}>() training = Constant<value = bool {{1}}>() "
        "y, mask = Dropout(x, ratio, training) }"
    )
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")  # Or it slows the next entrant.
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings, ["CPUExecutionProvider"])
    return functools.partial(session.run, None, {"x": x.numpy()})


def _bare_cudnn(x: Tensor) -> tuple[Work, Work]:
    """cuDNN's two calls, with everything described beforehand."""
    lib, handle = library.load(), library.create()
    tensor, dropout = library.create("TensorDescriptor"), library.create("DropoutDescriptor")
    state = torch.empty(library.query_size("cudnnDropoutGetStatesSize", handle), dtype=torch.uint8, device=x.device)
    lib.cudnnSetTensor4dDescriptor(tensor, library.NCHW, library.DATA_TYPES[x.dtype], 1, 1, 1, x.numel())
    lib.cudnnSetDropoutDescriptor(dropout, handle, P, state.data_ptr(), state.nbytes, 0)
    y, bits = torch.empty_like(x), packing.empty_bits(x.numel(), x.device)

    def call(function: str, _keep_alive: Tensor = state) -> None:
        arguments = tensor, x.data_ptr(), tensor, y.data_ptr(), bits.data_ptr(), bits.nbytes
        getattr(lib, function)(handle, dropout, *arguments)

    return functools.partial(call, "cudnnDropoutForward"), functools.partial(call, "cudnnDropoutBackward")


def run(options: Options) -> Iterator[Comparison]:
    device, on_gpu = options.device, options.device.type == "cuda"
    cases = [(27, torch.float32), (27, torch.bfloat16)] if on_gpu else [(20, torch.float32), (25, torch.float32)]
    for power, dtype in cases:
        x, name = torch.randn(2**power, dtype=dtype, device=device), f"2^{power} {dtype_name(dtype)}"
        (forward, backward), (forward_peers, backward_peers) = _nets(x), _torch_peers(x)
        forward_peers |= {"ONNX Runtime": _onnx_runtime(x)} if power == 20 else {}
        yield Comparison(f"{name}, forward", race({OURS: forward, **forward_peers}, gpu_clock=on_gpu))
        yield Comparison(f"{name}, backward", race({OURS: backward, **backward_peers}, gpu_clock=on_gpu))
    if on_gpu and cudnn.is_usable(device):
        x = torch.randn(2**27, device=device)
        for direction, ours, bare in zip(("forward", "backward"), _nets(x, "CUDNN"), _bare_cudnn(x), strict=True):
            times = race({OURS: ours, "bare cuDNN": bare}, gpu_clock=True)
            yield Comparison(f"CUDNN engine, 2^27 float32, {direction}", times)
