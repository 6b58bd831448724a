"""The Dropout and DropoutGrad operators, each alone in a net, at p = 0.1."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from benchmarks.timing import OURS, Comparison, Options, Work, dtype_name, race
from c2dropout import core, workspace
from c2dropout.kernels.backends import cudnn
from c2dropout.kernels.backends.cudnn import library
from c2dropout.kernels.mask import packing
from c2dropout.proto import caffe2_pb2

P = 0.1


def _nets(x: Tensor, engine: str = "DEFAULT") -> tuple[Work, Work]:
    """Runs of a forward net and of a backward net."""
    workspace.ResetWorkspace()
    workspace.feed_tensor("x", x)
    forward, backward = core.Net("forward"), core.Net("backward")
    with core.DeviceScope(core.DeviceOption(caffe2_pb2.CUDA if x.is_cuda else caffe2_pb2.CPU)):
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


def _on_gpu(device: torch.device) -> Iterator[Comparison]:
    for dtype in (torch.float32, torch.bfloat16):
        x = torch.randn(2**27, dtype=dtype, device=device)
        (forward, backward), (forward_peers, backward_peers) = _nets(x), _torch_peers(x)
        times = race({OURS: forward, **forward_peers}, gpu_clock=True)
        yield Comparison(f"2^27 {dtype_name(dtype)}, forward", times, at_most={"copy": 1.08})
        times = race({OURS: backward, **backward_peers}, gpu_clock=True)
        at_least = {"torch": 1.0} if dtype is torch.float32 else {}
        yield Comparison(f"2^27 {dtype_name(dtype)}, backward", times, {"copy": 1.05}, at_least)
    for dtype in (torch.float32, torch.float16) if cudnn.is_usable(device) else ():
        x = torch.randn(2**27, dtype=dtype, device=device)
        for direction, ours, bare in zip(("forward", "backward"), _nets(x, "CUDNN"), _bare_cudnn(x), strict=True):
            times = race({OURS: ours, "bare cuDNN": bare}, gpu_clock=True)
            yield Comparison(
                f"CUDNN engine, 2^27 {dtype_name(dtype)}, {direction}", times, at_most={"bare cuDNN": 1.05}
            )


def _on_cpu() -> Iterator[Comparison]:
    x = torch.randn(2**20)
    (forward, backward), (forward_peers, backward_peers) = _nets(x), _torch_peers(x)
    times = race({OURS: forward, **forward_peers, "ONNX Runtime": _onnx_runtime(x)}, rounds=31)
    yield Comparison("2^20 float32, forward", times, at_least={"torch": 20, "ONNX Runtime": 12})
    yield Comparison("2^20 float32, backward", race({OURS: backward, **backward_peers}))
    sizes = {OURS: workspace.GetBlobSizeBytes("mask"), "torch": torch.native_dropout(x, P, True)[1].nbytes}
    yield Comparison("2^20 elements, mask", {who: size / 1024 for who, size in sizes.items()}, {}, {"torch": 8}, "KiB")
    x = torch.randn(2**25)
    times = race({OURS: _nets(x)[0], **_torch_peers(x)[0]})
    yield Comparison("2^25 float32, forward", times, at_most={"copy": 1.3})


def run(options: Options) -> Iterator[Comparison]:
    return _on_gpu(options.device) if options.device.type == "cuda" else _on_cpu()
