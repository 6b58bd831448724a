"""`caffe2.python.build`: the build option that scripts ask about."""

__all__ = ["CAFFE2_NO_OPERATOR_SCHEMA"]

CAFFE2_NO_OPERATOR_SCHEMA = False
"""Every operator has a schema, so shape inference is always there."""
