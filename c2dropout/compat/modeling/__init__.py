"""Initializers and parameter sharing, under their names in `caffe2.python.modeling`."""
