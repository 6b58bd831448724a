"""Eight threads at once."""

import itertools
import sys
import threading

import numpy as np
import pytest
import torch

from c2dropout import brew, core, functional, kernels, model_helper, workspace
from tests.spec import mask_stream
from tests.stress.support import PATIENCE, THREADS, checked_run, dropout_net, in_new_interpreter, together
from tests.support import DEVICES, reference_mask

CALLS = 40
FORMS = {
    "plain": lambda x, **options: functional.dropout(x, 0.5, **options),
    "bits": lambda x, **options: functional.dropout(x, 0.5, save="bits", **options),
    "axes": lambda x, **options: functional.dropout(x, 0.5, axes=(0,), save="key", **options),
    "fused": lambda x, **options: functional.fused_dropout(x, 0.5, activation="relu", **options),
    "norm": lambda x, **options: functional.dropout_add_norm(x, 0 * x, torch.ones_like(x[0]), p=0.5, **options)[1],
}


def masks_from(form, device, generator, calls):
    """Each is checked against its gradient. On ones, the two are equal."""
    found = []
    for _ in range(calls):
        x = torch.ones(2, 128, device=device, requires_grad=True)
        y = FORMS[form](x, generator=generator)
        y.backward(torch.ones_like(y))
        found.append(torch.stack([y.detach(), x.grad]))
    outputs, gradients = torch.stack(found, 1).cpu()
    assert torch.equal(outputs, gradients) and outputs.unique().tolist() == [0, 2]
    return [each.numpy().tobytes() for each in outputs]


@pytest.mark.parametrize("shared", ["default", "given"])
@pytest.mark.parametrize("form", FORMS)
def test_threads_share_out_the_masks_of_one_generator(device, form, shared):
    def seeded():
        torch.manual_seed(3)
        return None if shared == "default" else torch.Generator(device).manual_seed(3)

    generator = seeded()
    found = sorted(itertools.chain(*together(lambda _: masks_from(form, device, generator, CALLS))))
    assert len(set(found)) == THREADS * CALLS
    assert found == sorted(masks_from(form, device, seeded(), THREADS * CALLS))


def test_threads_with_their_own_generators_get_what_they_would_alone(device):
    def work(number):
        generator = torch.Generator(device).manual_seed(number)
        return [masks_from(form, device, generator, 8) for form in FORMS]

    assert together(work) == [work(number) for number in range(THREADS)]


def test_each_thread_keeps_its_own_ratio_in_a_large_tensor(device):
    x = torch.ones(70_000, device=device)
    results = together(lambda number: functional.dropout(x, (number + 1) / 10, key=kernels.Key(number)))
    for number, y in enumerate(results):
        assert torch.equal(y.cpu() != 0, reference_mask(x.shape, (number + 1) / 10, number))


def test_nets_of_one_workspace_get_what_they_would_alone(device, engine):
    def work(number):
        with core.NameScope(f"thread{number}"):
            net = dropout_net(device, number, engine)
            return [checked_run(net) for _ in range(10)]

    found = together(work)
    assert len(workspace.Nets()) == THREADS
    assert np.array_equal(found, [work(number) for number in range(THREADS)])


def test_scopes_belong_to_their_threads():
    inside = threading.Barrier(THREADS)

    def work(number):
        assert (core.CurrentNameScope(), core.CurrentDeviceScope()) == ("", None)
        model, option = model_helper.ModelHelper("same"), core.DeviceOption(1, number)
        with core.NameScope(str(number)), core.DeviceScope(option), brew.arg_scope([brew.dropout], is_test=number):
            inside.wait(PATIENCE)
            brew.dropout(model, "x", "y")
            inside.wait(PATIENCE)
        (op,) = model.Proto().op
        return op.output[0], op.device_option.device_id, core.Arguments(op.arg).int("is_test")

    with core.NameScope("outer"), core.DeviceScope(core.DeviceOption(0)):
        assert together(work) == [(f"{number}/y", number, number) for number in range(THREADS)]


def test_no_two_nets_get_one_name():
    stems = ["twin", "twin_1", "twin_2", "twin_1_1", "twin_01", "twin_0", "twin_", "twin_150"]
    names = [*itertools.chain(*together(lambda _: [core.Net(stem).Name() for stem in stems * 25]))]
    assert len(set(names)) == len(names)


def test_the_workspace_can_be_listed_and_shared_while_it_grows():
    def work(number):
        for count in range(60):
            name = f"{number}/{count}"
            workspace.FeedBlob(name, np.float32([count]))
            workspace.feed_tensor(f"{name}/again", torch.from_numpy(workspace.fetch_tensor(name).numpy()))
            workspace.FeedBlob(name, np.float32([-1]))
            assert name in workspace.Blobs() and workspace.FetchBlob(f"{name}/again") == count
            if count % 20 == 0:
                assert workspace.InferShapesAndTypes([])[0][name] == [1]
                with pytest.raises(RuntimeError, match="there is no blob"):
                    workspace.FetchBlob("?")

    together(work)


def test_nets_created_at_once_agree_on_a_blob_that_all_write():
    def create(number):
        net = core.Net("writer")
        for _ in range(100):
            net.ConstantFill([], "common", shape=[1], value=float(number))
        workspace.CreateNet(net)
        return net

    for number, net in enumerate(together(create)):
        workspace.RunNet(net)
        assert workspace.FetchBlob("common") == number


def first_use(device):
    def work(number):
        # Half of the threads arrive when the operator is registered, and the rest of its module may not be.
        while number % 2 and "Dropout" not in core.registry._entries:
            pass
        assert core.IsOperatorWithEngine("Dropout", "MT19937")
        with core.NameScope(str(number)):
            mask = checked_run(dropout_net(device))
        assert np.array_equal(mask, reference_mask([256], 0.5, mask_stream.operator_seed(1, f"{number}/mask")))
        y = functional.fused_dropout(torch.ones(999, device=device), activation="relu", key=kernels.Key(number))
        assert torch.equal(y.cpu(), 2.0 * reference_mask([999], 0.5, number))

    assert "c2dropout.operators" not in sys.modules
    together(work)


@pytest.mark.parametrize("kind", DEVICES)
def test_the_first_use_of_everything_at_once(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("C2DROPOUT_CACHE_DIR", str(tmp_path))
    in_new_interpreter(first_use, kind)
