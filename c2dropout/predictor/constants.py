"""The names of the blobs and the keys in an exported database."""

import sys

META_NET_DEF = "!!META_NET_DEF"
PREDICTOR_DBREADER = "!!PREDICTOR_DBREADER"
PARAMETERS_BLOB_TYPE = "PARAMETERS_BLOB_TYPE"
INPUTS_BLOB_TYPE = "INPUTS_BLOB_TYPE"
OUTPUTS_BLOB_TYPE = "OUTPUTS_BLOB_TYPE"
GLOBAL_INIT_NET_TYPE = "GLOBAL_INIT_NET_TYPE"
PREDICT_INIT_NET_TYPE = "PREDICT_INIT_NET_TYPE"
PREDICT_NET_TYPE = "PREDICT_NET_TYPE"
TRAIN_INIT_PLAN_TYPE = "TRAIN_INIT_PLAN_TYPE"
TRAIN_PLAN_TYPE = "TRAIN_PLAN_TYPE"

predictor_constants = sys.modules[__name__]
"""Caffe2 has the constants as attributes of an object of this name, which is what scripts import."""
