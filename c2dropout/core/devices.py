"""Device options, the torch devices that they name, and the CPU's thread count."""

from collections.abc import Iterable

import torch

from c2dropout.proto import caffe2_pb2

HOST = torch.device("cpu")
DEVICE_KINDS = {caffe2_pb2.CPU: "cpu", caffe2_pb2.CUDA: "cuda"}


def DeviceOption(
    device_type: int,
    device_id: int = 0,
    random_seed: int | None = None,
    node_name: str | None = None,
    numa_node_id: int | None = None,
    extra_info: Iterable[str] | None = None,
) -> caffe2_pb2.DeviceOption:
    """Says where operators run.

    Args:
        device_type, device_id: `caffe2_pb2.CPU` or `caffe2_pb2.CUDA`, and which GPU.
        random_seed: Makes the operators' masks and fills the same on every device and every run.
        node_name, numa_node_id: Are stored, and have no effect on where an operator runs.
        extra_info: Strings that are stored too. `data_parallel_model` marks its replicas with them.
    """
    return caffe2_pb2.DeviceOption(
        device_type=device_type,
        device_id=device_id,
        random_seed=random_seed,
        node_name=node_name,
        numa_node_id=numa_node_id,
        extra_info=extra_info,
    )


def IsGPUDeviceType(device_type: int) -> bool:
    """Whether this is the number of CUDA or of HIP."""
    return device_type in (caffe2_pb2.CUDA, caffe2_pb2.DeviceTypeProto.Value("PROTO_HIP"))


def device_option_equal(
    opt1: caffe2_pb2.DeviceOption | None,
    opt2: caffe2_pb2.DeviceOption | None,
    ignore_node_name: bool = True,
    ignore_random_seed: bool = True,
) -> bool:
    """Whether two options name one device. All options for the CPU do, and None equals only None."""

    def key(option: caffe2_pb2.DeviceOption) -> tuple[object, ...]:
        device = option.device_type, option.device_type and option.device_id
        return device, ignore_node_name or option.node_name, ignore_random_seed or option.random_seed

    return opt1 is opt2 if opt1 is None or opt2 is None else key(opt1) == key(opt2)


def device_kind(device_type: int) -> str:
    if device_type not in DEVICE_KINDS:
        raise ValueError(f"the device type must be CPU (0) or CUDA (1), got {device_type}")
    return DEVICE_KINDS[device_type]


def torch_device(option: caffe2_pb2.DeviceOption | None) -> torch.device:
    """The device that an option names, which must exist."""
    if option is None or device_kind(option.device_type) == "cpu":
        return HOST
    count = torch.cuda.device_count()
    if not 0 <= option.device_id < count:
        raise RuntimeError(f"CUDA device {option.device_id} was asked for, but torch finds {count} CUDA devices")
    return torch.device("cuda", option.device_id)


_THREAD_FLAGS = ("--caffe2_omp_num_threads", "--caffe2_mkl_num_threads")


def GlobalInit(args: Iterable[str]) -> bool:
    """Sets torch's thread count from Caffe2's two flags for it. Its other flags tune logs and allocators it lacks."""
    for argument in args:
        flag, _, value = argument.partition("=")
        if flag in _THREAD_FLAGS:
            if not value.isdecimal():
                raise ValueError(f"GlobalInit: write {flag}=N, with N a number of threads, got {argument!r}")
            if int(value):
                torch.set_num_threads(int(value))
    return True
