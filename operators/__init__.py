"""The built-in operators. Importing this package registers them, and the registry does so at its first look-up."""

from c2dropout.operators import (  # noqa: F401
    activations,
    arithmetic,
    casts,
    copies,
    dropout,
    fills,
    fully_connected,
    gru,
    joining,
    learning_rate,
    losses,
    normalization,
    products,
    reductions,
    reshaping,
    sequences,
    sgd,
    slicing,
    sparse,
    sums,
)
