"""Generates a net's gradient operators. Names and input orders are Caffe2's, so saved nets run on either side."""
