"""Recurrent nets as modules."""

import numpy as np
import pytest
import torch

from c2dropout import core, model_helper, rnn_cell, to_torch, workspace
from tests.conversion.nets import assert_close
from tests.rnn.stacks import Stack


def fed(stack):
    return {str(name): torch.from_numpy(workspace.FetchBlob(name)) for name in ("x", "lengths", *stack.initial)}


def converted(stack):
    """From examples in which the batch, the length and a state's first axis cannot be told apart."""
    return to_torch(stack.net, inputs=fed(stack.create().feed(1, 1)), outputs=[stack.output, *stack.states])


@pytest.mark.parametrize(
    "options",
    [
        dict(cell="lstm", residual=[1]),
        dict(cell=["gru", "linear_gru"], drop_states=True),
        dict(cell=["tanh", "lstm"], memory_optimization=True),
    ],
)
def test_outputs_and_gradients_at_any_length_and_batch_size(device, options):
    stack = Stack(ratio=0.0, every_output=True, **options)
    module = converted(stack).to(device)
    for steps, batch in ((5, 3), (1, 2), (2, 1)):
        inputs = [x.to(device).requires_grad_(x.is_floating_point()) for x in fed(stack.feed(steps, batch)).values()]
        outputs = module(*inputs)
        sources = [inputs[0], *inputs[2:], *(getattr(module, str(name)) for name in stack.model.params)]
        gradients = torch.autograd.grad(sum(each.square().sum() for each in outputs), sources)
        assert_close([*outputs, *gradients], [torch.from_numpy(each) for each in stack.run()])


@pytest.mark.parametrize("variational", [False, True])
def test_dropout_within_a_step_follows_the_mode(variational):
    stack = Stack(width=16, cell="relu", variational=variational).create().feed(6, 8)
    for name in map(str, stack.model.params):  # Each layer passes its input on.
        shape = workspace.FetchBlob(name).shape
        workspace.FeedBlob(name, (np.eye(16) if name.endswith("i2h_w") else np.zeros(shape)).astype(np.float32))
    inputs = fed(stack) | {"x": torch.ones(6, 8, 16), "lengths": torch.full([8], 6).int()}
    module = to_torch(stack.net, inputs=inputs, outputs=stack.output)
    assert module(*inputs.values()).unique().tolist() == [1]
    y = module.train()(*inputs.values())
    assert y.unique().tolist() == [0, 4] and bool((y == y[0]).all()) is variational
    with torch.autocast("cpu"):
        module(*inputs.values()).float().sum().backward()
    assert all(each.grad is not None for each in module.parameters())


def test_an_attention_decoder_has_two_free_lengths():
    model, names = model_helper.ModelHelper(name="decoder"), ["x", "lengths", "h", "c", "context", "memory"]
    x, lengths, h, c, context, memory = map(core.BlobReference, names)
    y = rnn_cell.LSTMWithAttention(model, x, lengths, h, c, context, 4, memory, None, 4, 4, "decoder")[0]
    workspace.RunNetOnce(model.param_init_net)

    def inputs(steps, batch, known):
        states = [*torch.randn(3, 1, batch, 4), torch.randn(known, batch, 4)]
        return dict(zip(names, [torch.randn(steps, batch, 4), torch.full([batch], steps).int(), *states], strict=True))

    module, given = to_torch(model.net, inputs=inputs(2, 2, 2), outputs=y), inputs(3, 5, 6)
    for name, value in given.items():
        workspace.feed_tensor(name, value)
    workspace.RunNetOnce(model.net)
    assert_close(module(**given), torch.from_numpy(workspace.FetchBlob(y)))
