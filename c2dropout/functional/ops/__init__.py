"""The watched route: `torch.ops.c2dropout`, for torch.compile, export, TorchScript, torch.func and dispatch modes.

The operators draw the same masks as the eager route, but cost more host time. The compiler sees them as opaque:
lowering one to a mask and a product that it could fuse gains nothing, since its own random numbers cost more than our
extra pass. Users' saved programs name these operators, so a schema may only gain arguments that have defaults.
"""
