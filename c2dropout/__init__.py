"""Fast, reproducible dropout, with Caffe2's operators and model helpers on PyTorch."""

__version__ = "0.1.0"
