"""Looks up and adds the parts of a MetaNetDef."""

from collections.abc import Iterable
from typing import Any

from c2dropout import core
from c2dropout.proto import caffe2_pb2

__all__ = ["AddBlobs", "AddNet", "GetBlobs", "GetNet", "GetNetOriginal", "ReplaceBlobs", "get_comp_name"]


def get_comp_name(string: str, name: str) -> str:
    """The key for a role in the model called `name`, which may be empty."""
    return "_".join(filter(None, [string, name]))


def GetBlobs(meta_net_def: caffe2_pb2.MetaNetDef, key: str) -> list[str]:
    """The names that are listed under `key`, or none."""
    return next((list(entry.value) for entry in meta_net_def.blobs if entry.key == key), [])


def GetNetOriginal(meta_net_def: caffe2_pb2.MetaNetDef, key: str) -> Any:
    """The NetDef itself, so that edits change `meta_net_def`."""
    for entry in meta_net_def.nets:
        if entry.key == key:
            return entry.value
    raise KeyError(f"the model has no net {key}; it has {[entry.key for entry in meta_net_def.nets]}")


def GetNet(meta_net_def: caffe2_pb2.MetaNetDef, key: str) -> Any:
    """A copy of the NetDef, under a name that no other net has."""
    return core.Net(GetNetOriginal(meta_net_def, key)).Proto()


def AddNet(meta_net_def: caffe2_pb2.MetaNetDef, net_name: str, net_def: caffe2_pb2.NetDef) -> None:
    """Stores a copy of a net under this key."""
    meta_net_def.nets.add(key=net_name).value.CopyFrom(net_def)


def AddBlobs(meta_net_def: caffe2_pb2.MetaNetDef, blob_name: str, blob_def: Iterable[Any]) -> None:
    """Adds names to the list under the key `blob_name`."""
    ReplaceBlobs(meta_net_def, blob_name, [*GetBlobs(meta_net_def, blob_name), *blob_def])


def ReplaceBlobs(meta_net_def: caffe2_pb2.MetaNetDef, blob_name: str, blob_def: Iterable[Any]) -> None:
    """Makes these names the list under the key `blob_name`."""
    entry = next((each for each in meta_net_def.blobs if each.key == blob_name), None)
    (entry or meta_net_def.blobs.add(key=blob_name)).value[:] = map(str, blob_def)
