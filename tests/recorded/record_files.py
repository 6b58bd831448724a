"""Has the original Caffe2 write the files in files/. Run it as record.py is run."""

import json
import os
import struct
from pathlib import Path

from caffe2.proto import caffe2_pb2
from caffe2.python import core, workspace
from caffe2.python.predictor import mobile_exporter, predictor_exporter
from tests.recorded import file_cases

os.chdir(Path(__file__).with_name("files"))

for name, value in file_cases.BLOBS.items():
    workspace.FeedBlob(name, value)
workspace.RunOperatorOnce(core.CreateOperator("CreateMutex", [], "mutex"))
names = [*file_cases.BLOBS, "mutex"]
workspace.RunOperatorOnce(core.CreateOperator("Save", names, [], db="blobs.minidb", db_type="minidb", chunk_size=4))
options = caffe2_pb2.SerializationOptions()
options.options.add(float_format=caffe2_pb2.BlobSerializationOptions.FLOAT_BFLOAT16)
workspace.RunOperatorOnce(
    core.CreateOperator("Save", "float32", [], db="bfloat16.minidb", db_type="minidb", options=options)
)

workspace.RunOperatorOnce(core.CreateOperator("CreateCounter", [], "counter", init_count=2**40 + 7))
net = core.Net("unwritten")
net.Python(lambda inputs, outputs: outputs[1].reshape([0, 3]))([], ["untyped", "untyped_rows"])
workspace.RunNetOnce(net)
names = ["counter", "untyped", "untyped_rows", "int32"]
workspace.RunOperatorOnce(core.CreateOperator("Save", names, [], db="unusual.minidb", db_type="minidb"))

with open("examples.minidb", "wb") as file:
    for number in range(5):
        example = caffe2_pb2.TensorProtos()
        example.protos.add(dims=[1, 2], data_type=caffe2_pb2.TensorProto.BYTE, byte_data=bytes([number, 200]))
        example.protos.add(data_type=caffe2_pb2.TensorProto.INT32, int32_data=[number])
        file.write(struct.pack("<ii", 1, example.ByteSize()) + b"%d" % number + example.SerializeToString())
results = {name: file_cases.batches("examples.minidb", name) for name in file_cases.READS}

workspace.ResetWorkspace()
m = file_cases.model()
init_net, predict_net = mobile_exporter.Export(workspace, m.net, m.params)
Path("init_net.pb").write_bytes(init_net.SerializeToString())
Path("predict_net.pb").write_bytes(predict_net.SerializeToString())
meta = predictor_exporter.PredictorExportMeta(m.net, m.params, ["data"], ["y"], shapes={"data": [1, 3], "y": [1, 2]})
predictor_exporter.save_to_db("minidb", "predictor.minidb", meta)
# The original's Predictor fails on this pair, since Export makes an output of the mask that test mode never writes.
workspace.FeedBlob("data", file_cases.X)
workspace.RunNetOnce(predict_net)
results["y"] = workspace.FetchBlob("y").tolist()
Path("results.json").write_text(json.dumps(results) + "\n")
