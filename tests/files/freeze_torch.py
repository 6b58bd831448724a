"""What users of the PyTorch face store. freeze.py writes it."""

import pickle
import zipfile
from pathlib import Path

import torch

from c2dropout import Key, core, functional, keyed, nn

KEY = Key(2**64 - 3, 2**63 + 8)
X = torch.linspace(-2, 2, 6 * 5 * 4).reshape(6, 5, 4)


def values():
    functions = [getattr(functional, name) for name in ("dropout", "fused_dropout", "dropout_add_norm")]
    return [KEY, core.CreateOperator("Dropout", "x", ["y", "mask"], ratio=0.25, random_seed=1), *functions]


def layers():
    """One of each module that takes a single input."""
    kinds = (nn.Dropout1d, nn.AlphaDropout, nn.FeatureAlphaDropout, nn.DropPath)
    images = nn.Unflatten(2, (2, 2)), nn.Dropout2d(0.2), nn.Dropout3d(0.2), nn.Flatten(2)
    shared, fused = nn.Dropout(0.2, axes=[1], always=True), nn.FusedDropout(0.2, activation="gelu")
    return nn.Sequential(*(kind(0.2) for kind in kinds), *images, shared, fused)


class Block(nn.Module):
    def __init__(self, first, last):
        super().__init__()
        self.first, self.last = first, last

    def forward(self, x):
        return self.last(self.first(x), x)[0]


class KeyedBlock(Block):
    """TorchScript has no keys."""

    def forward(self, x):
        return functional.dropout(super().forward(x), 0.2, key=KEY.fold_in(5))


class Attention(nn.Module):
    def forward(self, x):
        return functional.scaled_dot_product_attention(x, x, x, None, 0.2, True, dropout_key=KEY)


def parts():
    norm = nn.DropoutAddNorm(4, 0.2)
    norm.load_state_dict({"weight": X[0, 0], "bias": X[0, 1]})
    return layers(), norm


def freeze_values():
    Path("values.pickle").write_bytes(pickle.dumps(values(), protocol=4))


def freeze_modules():
    torch.save(parts(), "modules.pt")


def freeze_scripted():
    """Without the records of where the source files lay."""
    torch.jit.save(torch.jit.script(Block(*parts())), "whole.pt")
    with zipfile.ZipFile("whole.pt") as whole, zipfile.ZipFile("scripted.pt", "w") as kept:
        for name in whole.namelist():
            if not name.endswith(".debug_pkl"):
                kept.writestr(name, whole.read(name))
    Path("whole.pt").unlink()


def freeze_exported():
    export(KeyedBlock(*parts()), "exported.pt2")


def freeze_attention():
    export(Attention(), "attention.pt2")


def keyed_masks():
    """A whole batch's, a part's, and those of layouts that are no part."""
    masks = []
    for samples in (None, range(3, 6), range(7, 11)):
        with keyed(KEY, samples):
            masks += [functional.dropout(torch.ones_like(X), 0.3, axes=axes) != 0 for axes in ((), 0, (1, 2))]
    return masks


def freeze_keyed_masks():
    torch.save(keyed_masks(), "keyed_masks.pt")


def export(module, name):
    """Without those records too."""
    program = torch.export.export(module, (X,))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, name)
