"""Workspaces, blobs and nets as objects. Caffe2 has these in `workspace.C`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from c2dropout.core.building.net import as_net_definition
from c2dropout.core.building.plans import ExecutionStep, Plan
from c2dropout.core.building.references import BlobLike, blob_name
from c2dropout.core.datatypes import torch_dtype
from c2dropout.core.runtime.blobs import BlobTable, PackedMask, untie
from c2dropout.core.runtime.executor import BoundNet
from c2dropout.core.runtime.randomness import Randomness
from c2dropout.files.handles import Mode, create_db, registered_dbs
from c2dropout.proto import as_message, caffe2_pb2
from c2dropout.workspace import values
from c2dropout.workspace.nets import CreateNet, NetLike
from c2dropout.workspace.nets import Nets as nets
from c2dropout.workspace.plans import run_plan
from c2dropout.workspace.spaces import Space, current
from c2dropout.workspace.values import Blobs as blobs

__all__ = ["Blob", "Mode", "Workspace", "blobs", "create_db", "has_mkldnn", "nets", "registered_dbs", "use_mkldnn"]

has_mkldnn = use_mkldnn = False
"""There is no IDEEP device."""


class Blob:
    """A blob of a `Workspace`. It also serves as its own tensor, which Caffe2 has a second class for."""

    def __init__(self, space: Space, name: str) -> None:
        self._space, self._name = space, name

    def feed(self, arg: Any, device_option: caffe2_pb2.DeviceOption | None = None) -> bool:
        """As `FeedBlob`, but the default device is the CPU in any scope."""
        option = caffe2_pb2.DeviceOption() if device_option is None else device_option
        return self._space.call(values.FeedBlob, self._name, arg, option)

    def fetch(self) -> Any:
        """As `FetchBlob`."""
        return self._space.call(values.FetchBlob, self._name)

    def serialize(self, name: BlobLike) -> bytes:
        """As `SerializeBlob`, under the given name."""
        return values.serialized(self._space.blobs[self._name], blob_name(name))

    def deserialize(self, serialized: bytes) -> None:
        """As `DeserializeBlob`."""
        self._space.call(values.DeserializeBlob, self._name, serialized)

    def is_tensor(self) -> bool:
        """Whether the value is an array of numbers or strings."""
        return isinstance(self._space.blobs[self._name].value, torch.Tensor | np.ndarray | PackedMask)

    def tensor(self) -> "Blob":
        """This same object."""
        return self

    as_tensor = tensor

    def to_torch(self) -> torch.Tensor:
        """As `fetch_tensor`."""
        return self._space.call(values.fetch_tensor, self._name)

    @property
    def data(self) -> Any:
        """An array that shares the memory of a blob on the CPU. It is valid until the next run."""
        value = self._space.blobs[self._name].value
        return value if isinstance(value, np.ndarray) else self.to_torch().numpy()

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the value."""
        return tuple(self._space.blobs[self._name].value.shape if self.is_tensor() else self.to_torch().shape)

    def init(self, dims: Sequence[int], data_type: int) -> None:
        """Makes the value zeros of this shape and DataType."""
        if data_type == caffe2_pb2.TensorProto.STRING:
            raise RuntimeError(f'blob "{self._name}": init makes only numbers; feed an array of strings instead')
        self.feed(torch.zeros(tuple(dims), dtype=torch_dtype(data_type), device="cpu"))


class _Current:
    def __get__(self, instance: object, owner: object) -> "Workspace":
        return around(current().blobs, current().nets)


class Workspace:
    """A workspace without a name, apart from the current one. `Workspace.current` is the current one as an object."""

    current = _Current()

    def __init__(self) -> None:
        self._space = Space()

    @property
    def blobs(self) -> dict[str, Blob]:
        """The blobs, by name."""
        return {name: Blob(self._space, name) for name in self._space.call(values.Blobs)}

    @property
    def nets(self) -> dict[str, BoundNet]:
        """The created nets, by name. Each has a `run()`."""
        return dict(self._space.nets)

    def create_blob(self, name: BlobLike) -> Blob:
        """Returns the blob of this name, after making it if need be."""
        self._space.call(values.CreateBlob, name)
        return Blob(self._space, blob_name(name))

    def feed_blob(self, name: BlobLike, arr: Any, device_option: caffe2_pb2.DeviceOption | None = None) -> bool:
        """As `FeedBlob`."""
        return self._space.call(values.FeedBlob, name, arr, device_option)

    def fetch_blob(self, name: BlobLike) -> Any:
        """As `FetchBlob`."""
        return self._space.call(values.FetchBlob, name)

    def has_blob(self, name: BlobLike) -> bool:
        """As `HasBlob`."""
        return self._space.call(values.HasBlob, name)

    def remove_blob(self, name: BlobLike) -> None:
        """Forgets a blob, if there is one. A created net that reads it then raises."""
        if (blob := self._space.blobs.get(blob_name(name))) is not None:
            untie(blob)
            blob.hold(None)
            blob.withdrawn = True

    def create_net(self, net: NetLike, overwrite: bool = False) -> BoundNet:
        """As `CreateNet`, but returns an object with `run()` and `cancel()`."""
        self._space.call(CreateNet, definition := as_net_definition(net), overwrite)
        return self._space.nets[definition.name]

    def run(self, obj: Any) -> None:
        """Runs an operator, a net or a plan once."""
        kind = getattr(getattr(obj, "DESCRIPTOR", None), "name", None)
        if kind == "PlanDef" or isinstance(obj, Plan | ExecutionStep):
            run_plan(self._space, obj)
            return
        is_net = kind != "OperatorDef"
        net = as_net_definition(obj) if is_net else caffe2_pb2.NetDef(op=[as_message(obj, caffe2_pb2.OperatorDef)])
        BoundNet(net, self._space.blobs, Randomness(), named=is_net).run()


def around(table: BlobTable, created: dict[str, BoundNet] | None = None) -> Workspace:
    """The object for blobs that exist already."""
    made = Workspace()
    made._space = Space(table, {} if created is None else created)
    return made
