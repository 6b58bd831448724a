"""The way from a net to a torch module, and from that to files that run without this package."""

from collections.abc import Mapping
from typing import Any

import torch

from c2dropout.conversion.axes import convert
from c2dropout.conversion.model import read_model


def to_torch(net: Any, init_net: Any = None, *, inputs: Mapping[Any, Any], outputs: Any = None) -> torch.nn.Module:
    """Returns a module that computes the net's outputs from its inputs, in eval mode.

    Its parameters and buffers are copies of the weights, under their blobs' names. Dropout and SpatialBN follow
    `train()` and `eval()`. It returns one output as a tensor, and several as a tuple.

    Args:
        net: A Net, a NetDef, or the bytes of one.
        init_net: The net that makes the weights, in the same forms. Any weight that it lacks comes from the workspace.
        inputs: For each input's name an example tensor, or a shape for float32. The module takes them in this order,
            and is on the examples' device. The batch size and the sequence length stay free.
        outputs: The blobs to return. By default they are the net's external outputs, or else its last result.

    Raises:
        ValueError: With a list of everything that cannot be converted.
    """
    model = read_model(net, init_net, inputs, outputs)
    devices = [each.device for each in model.inputs.values() if each.device.type not in ("cpu", "meta")]
    return convert(model)[0].to(devices[0] if devices else "cpu")
