"""A small model around each of our modules."""

import functools

import torch

from c2dropout import nn

X = torch.randn(24, 5, 3, 4, generator=torch.Generator().manual_seed(0))
FUSED = {
    "gelu": functools.partial(nn.FusedDropout, activation="gelu"),
    "relu in place": functools.partial(nn.FusedDropout, inplace=True, activation="relu"),
    "norm": functools.partial(nn.DropoutAddNorm, 4),
}
LAYERS = {
    "plain": nn.Dropout,
    "in place": functools.partial(nn.Dropout, inplace=True),
    "axes": functools.partial(nn.Dropout, inplace=True, axes=(1, -1)),
    "1d": lambda p, **options: nn.Sequential(nn.Flatten(2), nn.Dropout1d(p, **options)),
    "2d": nn.Dropout2d,
    "3d": nn.Dropout3d,
    "alpha": nn.AlphaDropout,
    "feature alpha": nn.FeatureAlphaDropout,
    "path": nn.DropPath,
    **FUSED,
}


class Model(nn.Module):
    """Models of one name have equal parameters."""

    __constants__ = ("takes_bias", "is_norm")

    def __init__(self, name, p=0.3, **options):
        super().__init__()
        self.linear, self.layer = nn.Linear(4, 4), LAYERS[name](p, **options)
        self.linear.load_state_dict({"weight": X[0, :4, 0], "bias": X[1, 0, 0]})
        self.bias = nn.Parameter(X[2, 0, 0].clone())
        self.is_norm, self.takes_bias = name == "norm", name in FUSED

    def forward(self, x):
        if self.is_norm:
            return self.layer(self.linear(x), x)[0]
        elif self.takes_bias:
            return self.layer(self.linear(x), x, self.bias)
        else:
            return self.layer(self.linear(x))


def drops(run, x=X):
    return not torch.equal(run(x), run(x))
