"""The keys that the product gives to successive calls, to layers and to time steps."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from c2dropout import Key, brew, functional, model_helper, rnn_cell, workspace
from c2dropout.functional.keys import next_key
from c2dropout.kernels.mask import stream

_WIDTH = 64
_RATIO = 0.5


def _checked(keys: list[Key], outputs: Sequence[NDArray[np.float32]], what: str) -> list[Key]:
    for number, (key, output) in enumerate(zip(keys, outputs, strict=True)):
        if not np.array_equal(output.ravel() != 0, functional.keep_mask(_WIDTH, _RATIO, key, device="cpu").numpy()):
            raise RuntimeError(f"{what} {number} did not draw the mask of {key}")
    return keys


def of_calls(count: int, seed: int, device: torch.device) -> list[Key]:
    """From a torch generator: a new seed for each call on the CPU, and a new offset on a GPU."""
    generator, x = torch.Generator(device).manual_seed(seed), torch.ones(_WIDTH, device=device)
    keys = [key for _ in range(count) if isinstance(key := next_key(x, generator), Key)]
    generator.manual_seed(seed)
    outputs = torch.stack([functional.dropout(x, _RATIO, generator=generator) for _ in range(count)])
    return _checked(keys, list(outputs.cpu().numpy()), "call")


def _create(model: model_helper.ModelHelper, seed: int) -> list[Key]:
    """Returns the first key of each of the net's masks."""
    for net in (model.param_init_net, model.net):
        net.set_rand_seed(seed, sequence_seed=False)
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net, overwrite=True)
    return [Key(each["seed"], each["offset"]) for each in workspace.get_dropout_state(model.net)["streams"]]


def of_layers(count: int, seed: int) -> list[Key]:
    model = model_helper.ModelHelper(name="layers")
    outputs = [brew.dropout(model, "x", f"drop{n}", ratio=_RATIO, is_test=False, use_cudnn=False) for n in range(count)]
    with workspace.WorkspaceGuard("randomness"):
        workspace.FeedBlob("x", np.ones(_WIDTH, np.float32))
        keys = _create(model, seed)
        workspace.RunNet(model.net)
        return _checked(keys, workspace.FetchBlobs(outputs), "layer")


class _Passing(rnn_cell.RNNCell):
    """Its state is its input, so that a stack's output shows a mask from inside the step net."""

    def get_state_names_override(self) -> Sequence[str]:
        return ["shown"]

    def apply_override(self, model: model_helper.ModelHelper, input_t: Any, *_: Any, **__: Any) -> Any:
        return [model.net.Copy(input_t, "shown")]


def of_time_steps(count: int, seed: int) -> list[Key]:
    """Of the dropout between two cells, over two runs with half of the steps each."""
    model = model_helper.ModelHelper(name="steps")
    cell = rnn_cell.MultiRNNCell([rnn_cell.DropoutCell(_Passing(), _RATIO, is_test=False), _Passing()])
    output, _ = cell.apply_over_sequence(model, "sequence", None, ["state", "state"])
    with workspace.WorkspaceGuard("randomness"):
        workspace.FeedBlob("sequence", np.ones((count // 2, 1, _WIDTH), np.float32))
        workspace.FeedBlob("state", np.ones((1, 1, _WIDTH), np.float32))
        (first,) = _create(model, seed)
        outputs = []
        for _ in range(2):
            workspace.RunNet(model.net)
            outputs += list(workspace.FetchBlob(output))
    keys = [Key(first.seed, first.offset + step * stream.OFFSET_STEP) for step in range(count)]
    return _checked(keys, outputs, "time step")
