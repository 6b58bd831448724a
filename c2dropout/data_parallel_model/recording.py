"""Adds the operators that gather each replica's random-number positions and own state, for rank 0 to save."""

from collections.abc import Iterable, Iterator

from c2dropout.core.passes.dataflow import inner_nets
from c2dropout.core.passes.dropout_arguments import DROPOUTS, is_fixed_in_test_mode
from c2dropout.core.passes.survey import expected_engine
from c2dropout.core.runtime.executor import device_option_of
from c2dropout.core.runtime.randomness import RANDOM_FILLS, lasting_name
from c2dropout.data_parallel_model import state
from c2dropout.data_parallel_model.replicas import HOST, Records, Replicas, operator
from c2dropout.kernels.mask.stream import without_device_scope
from c2dropout.model_helper import ModelHelper
from c2dropout.operators.collectives.handshakes import digest
from c2dropout.operators.collectives.mask_positions import ledger_for
from c2dropout.operators.io import checkpoint_names
from c2dropout.proto import caffe2_pb2
from c2dropout.workspace.spaces import current

Operators = list[caffe2_pb2.OperatorDef]


def _random_operators(operators: Iterable[caffe2_pb2.OperatorDef]) -> Iterator[caffe2_pb2.OperatorDef]:
    for op in operators:
        if op.type in RANDOM_FILLS or (op.type in DROPOUTS and not is_fixed_in_test_mode(op)):
            yield op
        for inner in inner_nets(op):
            yield from _random_operators(inner.op)


def fingerprint(model: ModelHelper, replicas: Replicas) -> str:
    """Tells models apart by their parameters, forward pass and seeds. Call it before the gradients are added.

    It is the same on any devices, and each time that a script builds the model.
    """
    net = model.net.Proto()
    operators = [
        (op.type, list(map(lasting_name, op.output)), device_option_of(op, net).random_seed)
        for op in net.op
        if op.output and not replicas.owner(op.output[0])
    ]
    parameters = [without_device_scope(str(each)) for each in model.GetAllParams(replicas.prefixes[0])]
    return f"{digest([parameters, operators]) % 2**32:08x}"


def record_names(model: ModelHelper, tag: str = "") -> Records:
    kinds = checkpoint_names.MASKS, checkpoint_names.GENERATORS, checkpoint_names.REPLICAS
    return Records(*(f"{model.name}{kind}{tag and '_'}{tag}" for kind in kinds))


def clear_records(names: Iterable[str]) -> Operators:
    shapes = ((name, [0, 0, 2] if checkpoint_names.MASKS in name else [0]) for name in names)
    settings = dict(value=0, dtype=caffe2_pb2.TensorProto.INT64)
    return [operator("ConstantFill", [], [name], HOST, shape=shape, **settings) for name, shape in shapes]


def add_recording(model: ModelHelper, replicas: Replicas) -> None:
    """Has each run start its random numbers from blobs of the checkpoint, and leave their new position there.

    BMUF's processes share theirs when a block ends. Others do at every step, along with `replicas.own_state`.
    """
    operators = model.net.Proto().op
    random_ops = [position for position, op in enumerate(operators) if any(_random_operators([op]))]
    if not random_ops and not own_state(model, replicas) and not replicas.block_nets:
        return
    first = ledger_for(current().blobs, record_names(model).masks, replicas.fingerprint).model
    names = replicas.records = record_names(model, "" if first == replicas.fingerprint else replicas.fingerprint)
    model.param_init_net.extend_ops(clear_records(names))
    if random_ops:
        pending, known = f"_{names.masks}_pending", _identity(model, replicas)
        alone = {"num_shards": None} if replicas.block_nets else {}
        model.net.AddExternalInput(names.masks)
        model.net.AddExternalInput(names.generators)
        operators = model.net.Proto().op
        operators.insert(random_ops[-1] + 1, replicas.collective("_GatherMasks", [pending], [pending], **alone))
        operators.insert(0, replicas.collective("_SeekMasks", names[:2], [pending], **known))
        operators.append(operator("_RecordMasks", [pending], [names.masks, pending, names.generators], HOST, **known))
    if not replicas.block_nets:
        model.net.extend_ops(_record_own_state(model, replicas, names))


def _identity(model: ModelHelper, replicas: Replicas) -> dict[str, str]:
    return dict(model=replicas.fingerprint, net=model.net.Name())


def own_state(model: ModelHelper, replicas: Replicas) -> list[str]:
    """The blobs that may differ between replicas, when a step or a block has ended."""
    if replicas.total == 1:
        return []
    if not replicas.block_nets:
        return replicas.own_state
    equalised = {name for op in replicas.block_nets[1].Proto().op for name in op.output}
    return [name for name in state.changed_by_steps(model, replicas) if name not in equalised]


def stored_name(replicas: Replicas, name: str) -> str:
    """A blob's name in the record of its replica's state, which is the same for all replicas."""
    return name.replace(replicas.prefixes[replicas.owner(name) or 0], "/")


def _record_own_state(model: ModelHelper, replicas: Replicas, records: Records) -> Operators:
    names = own_state(model, replicas)
    owners, stored = [replicas.owner(name) or 0 for name in names], [stored_name(replicas, name) for name in names]
    record = replicas.collective("_RecordReplicas", names, [records.replicas], owners=owners, names=stored)
    return [record] if names else []


def after_block(model: ModelHelper, replicas: Replicas) -> Operators:
    """What BMUF records when its replicas meet."""
    assert replicas.records is not None
    names = replicas.records
    sharing = replicas.collective("_ShareMasks", names[:2], names[:2], **_identity(model, replicas))
    draws = any(op.type == "_SeekMasks" for op in model.net.Proto().op)
    return [*([sharing] if replicas.processes and draws else []), *_record_own_state(model, replicas, names)]


def saved_records(model: ModelHelper, replicas: Replicas) -> list[str]:
    """Those of the model's records that can hold something."""
    if replicas.records is None:
        return []
    net = model.net.Proto()
    random_ops = list(_random_operators(net.op))
    dropouts = [op for op in random_ops if op.type in DROPOUTS]
    has_generators = len(dropouts) < len(random_ops) or any(expected_engine(op, net) == "MT19937" for op in dropouts)
    needs = bool(dropouts), has_generators, bool(own_state(model, replicas))
    return [name for name, is_needed in zip(replicas.records, needs, strict=True) if is_needed]
