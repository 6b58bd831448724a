"""Creates and runs the nets of a data-parallel model."""

from c2dropout import core, workspace
from c2dropout.data_parallel_model import recording
from c2dropout.data_parallel_model.processes import DEFAULT_TIMEOUT, checked_timeout
from c2dropout.data_parallel_model.replicas import replicas_of
from c2dropout.model_helper import ModelHelper
from c2dropout.proto import caffe2_pb2, copy_of


def CreateNet(model: ModelHelper, overwrite: bool = False) -> None:
    """Creates the model's net, and for a BMUF model the one that ends a block."""
    replicas = replicas_of(model)
    workspace.CreateNet(model.net, overwrite)
    if replicas.block_nets:
        workspace.CreateNet(_with_records(model, replicas.block_nets[1]), overwrite)


def _with_records(model: ModelHelper, block_end: core.Net) -> caffe2_pb2.NetDef:
    """Made this late because a script may add state to a model after it is built."""
    definition = copy_of(block_end.Proto())
    definition.op.extend(recording.after_block(model, replicas_of(model)))
    return definition


def RunInitNet(model: ModelHelper) -> None:
    """Fills the parameters, gives all replicas the same ones, and creates the net. Every process must call it."""
    block_nets = replicas_of(model).block_nets or ()
    for net in (model.param_init_net, *block_nets[:1]):
        workspace.RunNetOnce(net)
    CreateNet(model)


def RunNet(model: ModelHelper, num_iterations: int) -> None:
    """Runs `num_iterations` steps. For a BMUF model they are one block."""
    block_nets = replicas_of(model).block_nets
    workspace.RunNet(model.net, num_iterations)
    if block_nets:
        workspace.RunNet(block_nets[1])


def RunWarmup(model: ModelHelper) -> None:
    """Runs a BMUF model's `warmup_iterations`, and then starts all replicas from the first one's parameters."""
    warmup = replicas_of(model).warmup
    if warmup is None:
        raise ValueError(f'model "{model.name}" has no warm-up; build it with Parallelize_BMUF(warmup_iterations=...)')
    workspace.RunNet(model.net, warmup[0])
    workspace.RunNetOnce(_with_records(model, warmup[1]))


def Synchronize(model: ModelHelper, timeout_sec: float = DEFAULT_TIMEOUT) -> None:
    """Waits until every process has called it, and raises if that takes more than `timeout_sec`."""
    replicas, timeout = replicas_of(model), checked_timeout(timeout_sec, "timeout_sec")
    if replicas.processes:
        workspace.RunOperatorOnce(replicas.collective("_Barrier", [], [], timeout_sec=timeout))
