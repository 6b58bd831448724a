"""Trains a convnet with dropout on scikit-learn's handwritten digits, saves it, and predicts from its files."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from c2dropout import brew, core, model_helper, optimizer, workspace
from c2dropout.predictor import mobile_exporter
from c2dropout.proto import caffe2_pb2

BATCH = 32


def build(is_test: bool) -> model_helper.ModelHelper:
    model = model_helper.ModelHelper(name="predict" if is_test else "train", init_params=not is_test)
    x = brew.relu(model, brew.conv(model, "data", "conv1", 1, 16, 3, pad=1), "relu1")
    x = brew.relu(model, brew.conv(model, x, "conv2", 16, 32, 3, pad=1), "relu2")
    x = brew.dropout(model, brew.max_pool(model, x, "pool", kernel=2, stride=2), "drop", ratio=0.3, is_test=is_test)
    scores = brew.fc(model, x, "scores", 32 * 4 * 4, 10)
    if is_test:
        model.net.AddExternalOutput(brew.softmax(model, scores, "probabilities"))
        core.fuse_dropout(model.net)  # Removes the Dropout.
    else:
        model.AddGradientOperators([model.net.SoftmaxWithLoss([scores, "label"], ["probabilities", "loss"])[1]])
        optimizer.build_adam(model, 0.005)
    return model


def train(images: Any, labels: Any, epochs: int) -> None:
    model = build(is_test=False)
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net, input_blobs=["data", "label"])
    shuffler = np.random.default_rng(0)
    for _ in range(epochs):
        for rows in np.array_split(shuffler.permutation(len(labels)), len(labels) // BATCH):
            workspace.FeedBlob("data", images[rows])
            workspace.FeedBlob("label", labels[rows])
            workspace.RunNet(model.net)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write init_net.pb and predict_net.pb")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if workspace.has_gpu_support else "cpu")
    parser.add_argument("--epochs", type=int, default=20)
    given = parser.parse_args()
    if given.device == "cuda" and not workspace.has_gpu_support:
        parser.error("torch finds no CUDA device")
    given.folder.mkdir(parents=True, exist_ok=True)

    images, labels = load_digits(return_X_y=True)
    images = images.astype(np.float32).reshape(-1, 1, 8, 8) / 16
    train_images, test_images, train_labels, test_labels = train_test_split(images, labels, random_state=0)
    device_type = caffe2_pb2.CUDA if given.device == "cuda" else caffe2_pb2.CPU
    with core.DeviceScope(core.DeviceOption(device_type, random_seed=0)):
        train(train_images, train_labels.astype(np.int32), given.epochs)

    model = build(is_test=True)  # Outside the device scope, so that the files need no GPU.
    paths = given.folder / "init_net.pb", given.folder / "predict_net.pb"
    for path, net in zip(paths, mobile_exporter.Export(workspace, model.net, model.params), strict=True):
        path.write_bytes(net.SerializeToString())

    workspace.ResetWorkspace()
    (probabilities,) = workspace.Predictor(paths[0].read_bytes(), paths[1].read_bytes()).run({"data": test_images})
    print(f"from the files in {given.folder}: accuracy {np.mean(probabilities.argmax(1) == test_labels):.2%}")


if __name__ == "__main__":
    main()
