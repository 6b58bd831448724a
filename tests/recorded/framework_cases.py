"""Cases of nets, workspaces and checkers. The rules of cases.py hold here too."""

import numpy as np

from caffe2.proto import caffe2_pb2
from caffe2.python import brew, core, gradient_checker, model_helper, net_printer, workspace

from .cases import array, listing, values

NUMBERS, STRUCTURES = {}, {}


def structure(function):
    STRUCTURES[function.__name__] = function
    return function


def described(net):
    return [listing(net), sorted(set(net.Proto().external_input)), sorted(net.Proto().external_output)]


def forked(name):
    net = core.Net(name)
    left, right = net.Relu("x", "left"), net.Mul(["x", "w"], "right")
    net.Tanh(right, right)
    net.Sigmoid(net.Add([left, right], "sum"), "y")
    net.Exp(left, "aside")
    return net


@structure
def partial_clones():
    net = forked("whole")
    requests = [({"x": "z"}, ["y"]), (["left", "right"], ["y"]), ([("left", "given")], ["sum", "aside"])]
    clones = [net.ClonePartial(f"part{i}", *request) for i, request in enumerate(requests)]
    return [[described(clone), [str(each) for each in outputs]] for clone, outputs in clones]


@structure
def blob_versions():
    ssa, last = core.get_ssa(forked("numbered"))
    paths = [core.get_op_ids_in_path(ssa, last, given, ["y"]) for given in ([], ["right"], ["sum"])]
    producers = sorted([*value, at] for value, at in core.get_output_producers(ssa).items())
    return [last, sorted(core.get_undefined_blobs(ssa)), producers, paths]


@structure
def complete_net_split_again():
    model, other = model_helper.ModelHelper(name="first"), model_helper.ModelHelper(name="second")
    brew.relu(model, brew.fc(model, "x", "h", 2, 3), "y")
    other.ConstructInitTrainNetfromNet(model.GetCompleteNet())
    return [described(other.param_init_net), described(other.net)]


@structure
def equal_device_options():
    options = [core.DeviceOption(kind, i) for kind in (caffe2_pb2.CPU, caffe2_pb2.CUDA) for i in (0, 1)]
    options += [None, core.DeviceOption(0, node_name="a"), core.DeviceOption(0, random_seed=3)]
    flags = [(), (False,), (True, False)]
    return [[int(core.device_option_equal(a, b, *each)) for a in options for b in options] for each in flags]


@structure
def printed_nets():
    net = core.Net("printed")
    net.Dropout("x", ["y", "mask"], ratio=0.25)
    net.Transpose("y", "z", axes=[1, 0], device_option=core.DeviceOption(caffe2_pb2.CUDA, 1))
    net.Print("z", [], note="text")
    texts = [net_printer.to_string(net), net_printer.to_string(net, c2_syntax=False)]
    texts.append(net_printer.to_string(core.execution_step("step", net, num_iter=3)))
    return [text.replace(net.Name(), "net").splitlines() for text in texts]


@structure
def workspace_objects():
    space, net = workspace.C.Workspace(), core.Net("apart")
    space.create_blob("x").feed(np.array([1, -2], np.float32))
    net.Scale("x", "x", scale=2.0)
    created = space.create_net(net)
    created.run()
    space.run(net)
    space.run(core.CreateOperator("Relu", "x", "y"))
    space.run(core.Plan(core.execution_step("twice", net, num_iter=2)))
    space.create_blob("copy").deserialize(space.blobs["y"].serialize("copy"))
    space.remove_blob("y")
    return [{name: blob.fetch().tolist() for name, blob in space.blobs.items()}, workspace.Blobs(), len(space.nets)]


def checker_at_a_kink():
    x = values(2, 3)
    x[0, 0], x[1, 1] = 0, 0.01
    checker = gradient_checker.GradientChecker(0.05, 0.02)
    passed, gradient, estimate = checker.CheckSimple(core.CreateOperator("Relu", "x", "y"), [x], 0, [0])
    return [array(np.float32(each)) for each in ([passed], gradient, estimate)]


NUMBERS["checker_at_a_kink"] = checker_at_a_kink
