import contextlib

import torch

from c2dropout import functional as F

SAVES = ["auto", "bits", "key"]
TRACER_WARNINGS = [
    "ignore:TensorFloat32",
    "ignore:The CUDA Graph is empty",
    "ignore:The .grad attribute",
    "ignore::DeprecationWarning",
    "ignore::FutureWarning",
]


def leaf(*shape, device="cpu", dtype=torch.float32):
    return (torch.rand(shape, device=device, dtype=dtype) + 1).requires_grad_()


def generator_state(device):
    return torch.cuda.get_rng_state() if device == "cuda" else torch.get_rng_state()


@contextlib.contextmanager
def no_draws(device):
    before = generator_state(device)
    yield
    assert torch.equal(generator_state(device), before)


@contextlib.contextmanager
def saved_bytes():
    """The sizes of the tensors that are saved for backward."""
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.nbytes) or tensor, lambda t: t):
        yield sizes


def seeded(function, *arguments, seed=1, **options):
    if seed is not None:
        torch.manual_seed(seed)
    return function(*arguments, **options)


def with_gradient(function, x, seed=1):
    """The result, and the gradient of a weighted sum of it."""
    y = seeded(function, x, seed=seed)
    weights = torch.linspace(1, 2, y.numel(), dtype=y.dtype, device=y.device).view(y.shape)
    return y.detach(), torch.autograd.grad(y, x, weights)[0]


def traced(function, **options):
    return torch.compile(function, fullgraph=True, **{"backend": "aot_eager", **options})


def ours_in(program):
    return [node for node in program.graph.nodes if "c2dropout" in str(node.target)]


def captured(work, generator=None):
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        work()
    if generator is not None:
        graph.register_generator_state(generator)
    with torch.cuda.graph(graph, stream=side):
        results = work()
    return lambda: graph.replay() or [each.detach().clone() for each in results]


FORMS = {
    "plain": lambda x, **options: F.dropout(x, 0.3, **options),
    "axes": lambda x, **options: F.dropout(x, 0.3, axes=-2, **options),
    "transposed": lambda x, **options: F.dropout(x.transpose(0, -1), 0.3, **options).transpose(0, -1),
    "in place": lambda x, **options: F.dropout(x * 1, 0.3, inplace=True, **options),
    "alpha": lambda x, **options: F.alpha_dropout(x, 0.3, True, **options),
    "feature alpha": lambda x, **options: F.feature_alpha_dropout(x, 0.3, True, **options),
}
"""Each takes a tensor of three dimensions or more."""
