"""The watched route: `torch.ops.c2dropout`, for torch.compile, export, TorchScript, torch.func and dispatch modes.

The operators draw the same masks as the eager route, but cost more host time. Users' saved programs name them, so a
schema may only gain arguments that have defaults.
"""
