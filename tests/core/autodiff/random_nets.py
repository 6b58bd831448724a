"""Random nets, and what torch's autograd says of each."""

import random

import torch
import torch.nn.functional as F

from c2dropout import core, workspace

SHAPE = (3, 4)
LEAVES = {"x": SHAPE, "w": SHAPE, "bias": SHAPE[1:], "matrix": (4, 4)}
ACTIVATIONS = {"": lambda x: x, "relu": F.relu, "gelu": F.gelu, "silu": F.silu}
UNARY = {
    "Relu": F.relu,
    "LeakyRelu": F.leaky_relu,
    "Gelu": F.gelu,
    "Swish": F.silu,
    "Tanh": torch.tanh,
    "Sigmoid": torch.sigmoid,
    "Softmax": lambda x: x.softmax(1),
    "Negative": torch.neg,
    "Copy": torch.clone,
    "StopGradient": torch.detach,
}
BINARY = {"Add": torch.add, "Sub": torch.sub, "Mul": torch.mul, "Sum": torch.add}
OUT_OF_PLACE = {"Gelu", "Swish", "FC", "Gather", "Alias", "Python"}


def square(inputs, outputs):
    outputs[0].feed(inputs[0].data ** 2)


def square_gradient_in_place(inputs, outputs):
    x, _, dy = inputs
    dy.data[...] *= 2 * x.data
    outputs[0].feed(dy.data)


def double(inputs, outputs):
    inputs[0].data[...] *= 2


def increment(inputs, outputs):
    inputs[0].data[...] += 1


class RandomNet:
    """`steps` repeat the net in torch. A blob is a list of one tensor, which its aliases share."""

    def __init__(self, seed, kinds):
        self.draws, self.net, self.steps = random.Random(seed), core.Net("random"), []
        self.names = ["x", "w"]
        # In place, StopGradient cuts off one name of a blob, which a shared list cannot express.
        self.out_of_place = OUT_OF_PLACE | ({"StopGradient"} if "alias" in kinds else set())
        for _ in range(self.draws.randint(2, 9)):
            getattr(self, self.draws.choice(kinds))()
        self.targets = sorted({self.names[-1], *self.draws.sample(self.names, self.draws.choice([0, 0, 1]))})
        self.targets = [name for name in self.targets if name not in LEAVES]

    def pick(self):
        return self.names[-1] if self.draws.random() < 0.65 else self.draws.choice(self.names)

    def place(self, kind, inputs):
        """A name for the output: an input's, some other blob's, or a new one."""
        chance, others = self.draws.random(), [name for name in self.names if name not in (*LEAVES, *inputs)]
        if chance < 0.35 and kind not in self.out_of_place:
            name = self.draws.choice([name for name in inputs if name in self.names])
        else:
            name = self.draws.choice(others) if chance > 0.95 and others else f"b{len(self.steps)}"
        self.names = [*(each for each in self.names if each != name), name]
        return name

    def compute(self, function, inputs, output):
        def step(blobs):
            blobs.setdefault(output, [None])[0] = function(*(blobs[name][0] for name in inputs))

        self.steps.append(step)

    def add(self, kind, inputs, function, **arguments):
        output = self.place(kind, inputs)
        getattr(self.net, kind)(inputs, output, **arguments)
        self.compute(function, inputs, output)

    def unary(self, kinds=tuple(UNARY)):
        self.add(kind := self.draws.choice(kinds), [self.pick()], UNARY[kind])

    def binary(self, kinds=tuple(BINARY)):
        inputs = self.draws.sample([self.pick(), self.draws.choice(self.names)], 2)
        self.add(kind := self.draws.choice(kinds), inputs, BINARY[kind])

    def bias(self):
        self.add("Add", self.draws.sample([self.pick(), "bias"], 2), torch.add)

    def layer(self):
        self.add("FC", [self.pick(), "matrix", "bias"], F.linear)

    def gather(self):
        self.add("Gather", [self.pick(), "rows"], lambda table, rows: table[rows])

    def drop(self, kind, inputs, before, after, **arguments):
        ratio, is_test = self.draws.choice([0.0, 0.3, 0.3, 0.5, 1.0]), self.draws.random() < 0.2
        output, mask = self.place(kind, inputs if kind == "FusedDropout" else inputs[:1]), f"mask{len(self.steps)}"
        if self.draws.random() < 0.25:
            mode = [self.net.ConstantFill([], shape=[1], value=value) for value in (ratio, int(is_test))]
        else:
            mode, arguments = [], dict(arguments, ratio=ratio, is_test=is_test)
        getattr(self.net, kind)([*inputs, *mode], [output, mask], **arguments)

        def function(*values):
            factor = 1 if is_test else workspace.fetch_tensor(mask).cpu() / ((1 - ratio) or 1)
            return after(before(*values) * factor, *values)

        self.compute(function, inputs, output)

    def dropout(self):
        self.drop("Dropout", [self.pick()], lambda x: x, lambda y, x: y)

    def fused(self):
        has_bias, has_residual = self.draws.random() < 0.5, self.draws.random() < 0.7
        activation = self.draws.choice(list(ACTIVATIONS))
        self.drop(
            "FusedDropout",
            [self.pick(), *["bias"] * has_bias, *[self.draws.choice(self.names)] * has_residual],
            lambda *values: ACTIVATIONS[activation](values[0] + values[1] if has_bias else values[0]),
            lambda y, *values: y + values[-1] if has_residual else y,
            has_bias=has_bias,
            has_residual=has_residual,
            broadcast_residual=self.draws.random() < 0.3,
            activation=activation,
        )

    def block(self):
        """What fuse_dropout looks for."""
        activation = lambda: self.unary(["Relu", "Relu", "Gelu", "Swish"])  # noqa: E731
        for part in (self.bias, activation, self.dropout, lambda: self.binary(["Add", "Sum"])):
            if part == self.dropout or self.draws.random() < 0.6:
                part()

    def alias(self):
        source = self.pick()
        name = self.place("Alias", [source])
        self.net.Alias(source, name)
        self.steps.append(lambda blobs: blobs.update({name: blobs[source]}))

    def python(self):
        source = self.pick()
        name = self.place("Python", [source])
        self.net.Python(square, square_gradient_in_place)(source, name)
        self.compute(torch.square, [source], name)

    def change(self):
        """The gradient of a net's input is that of its changed value, which for an increment is the same."""
        name = self.pick()
        is_shift = self.draws.random() < 0.5 or any(op.type == "Alias" for op in self.net.Proto().op) or name in LEAVES
        self.net.Python(increment if is_shift else double)(name, [])
        self.compute((lambda x: x + 1) if is_shift else (lambda x: 2 * x), [name], name)

    def expected(self, fed):
        """The targets' values and the leaves' gradients in a second run, which starts with the ties of the first."""
        blobs = {}
        for _ in range(2):
            leaves = {name: fed[name].clone().requires_grad_() for name in LEAVES}
            for name, value in {**leaves, "rows": fed["rows"]}.items():
                blobs.setdefault(name, [None])[0] = value
            for step in self.steps:
                step(blobs)
        values = {name: blobs[name][0] for name in self.targets}
        loss = sum((value * fed[f"d{name}"]).sum() for name, value in values.items())
        loss = loss + sum(0 * leaf.sum() for leaf in leaves.values())
        return values, dict(zip(leaves, torch.autograd.grad(loss, list(leaves.values())), strict=True))
