"""A pickle names the module of each class and function in it, and only the public modules stay where they are."""

import io
import pickle

from c2dropout import functional
from tests.files import freeze_torch


def test_a_pickle_names_only_public_modules():
    named = set()

    class Watcher(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(module)
            return super().find_class(module, name)

    functions = [value for name, value in vars(functional).items() if "dropout" in name or name == "keep_mask"]
    Watcher(io.BytesIO(pickle.dumps([*freeze_torch.values(), *functions, *freeze_torch.parts()]))).load()
    ours = {module for module in named if module.startswith("c2dropout")}
    assert ours == {"c2dropout", "c2dropout.functional", "c2dropout.nn", "c2dropout.proto.caffe2_pb2"}
