"""The built-in operators. Importing this package registers them, and the registry does so at its first look-up."""

from c2dropout.operators import (  # noqa: F401
    activations,
    arithmetic,
    copies,
    dropout,
    fills,
    fully_connected,
    joining,
    learning_rate,
    losses,
    lstm,
    recurrent,
    sgd,
    sparse,
    sums,
)
