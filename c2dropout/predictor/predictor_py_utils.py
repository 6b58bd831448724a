"""Looks up the parts of a MetaNetDef."""

from typing import Any

from c2dropout import core
from c2dropout.proto import caffe2_pb2

__all__ = ["GetBlobs", "GetNet", "GetNetOriginal", "get_comp_name"]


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
