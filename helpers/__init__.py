"""The functions behind `brew`. Each takes a ModelHelper first, and adds operators and parameters to it."""
