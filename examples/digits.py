"""Trains a perceptron on scikit-learn's handwritten digits, with and without dropout, over several seeds."""

import argparse
import statistics
from typing import Any, NamedTuple

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import tqdm

from c2dropout import brew, core, model_helper, optimizer, workspace
from c2dropout.proto import caffe2_pb2

BATCH = 32


class Data(NamedTuple):
    images: Any
    labels: Any


def build(ratio: float, engine: str, is_test: bool) -> model_helper.ModelHelper:
    model = model_helper.ModelHelper(name="test" if is_test else "train", init_params=not is_test)
    with brew.arg_scope([brew.dropout], ratio=ratio, is_test=is_test, engine=engine):
        hidden = brew.relu(model, brew.fc(model, brew.dropout(model, "x", "drop0"), "fc1", 64, 512), "relu1")
        scores = brew.fc(model, brew.dropout(model, hidden, "drop1"), "fc2", 512, 10)
    probabilities, loss = model.net.SoftmaxWithLoss([scores, "label"], ["prob", "loss"])
    if is_test:
        brew.accuracy(model, [probabilities, "label"], "accuracy")
    else:
        model.AddGradientOperators([loss])
        optimizer.build_sgd(model, 0.1, momentum=0.9, policy="inv", gamma=0.002, power=1.0)
    return model


def train_and_test(train: Data, test: Data, ratio: float, engine: str, epochs: int, seed: int, bar: Any) -> list[float]:
    """The test loss and accuracy after training."""
    workspace.ResetWorkspace()
    model = build(ratio, engine, is_test=False)
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net, input_blobs=["x", "label"])
    shuffler = np.random.default_rng(seed)
    for _ in range(epochs):
        for rows in np.array_split(shuffler.permutation(len(train.labels)), len(train.labels) // BATCH):
            workspace.FeedBlob("x", train.images[rows])
            workspace.FeedBlob("label", train.labels[rows])
            workspace.RunNet(model.net)
        bar.update()
    workspace.FeedBlob("x", test.images)
    workspace.FeedBlob("label", test.labels)
    workspace.RunNetOnce(build(ratio, engine, is_test=True).net)
    return [float(value) for value in workspace.FetchBlobs(["loss", "accuracy"])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if workspace.has_gpu_support else "cpu")
    parser.add_argument("--engine", choices=["DEFAULT", "CUDNN"], default="DEFAULT")
    parser.add_argument("--ratio", type=float, default=0.2)
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--seeds", type=int, default=5)
    given = parser.parse_args()
    if given.device == "cuda" and not workspace.has_gpu_support:
        parser.error("torch finds no CUDA device")
    if given.seeds < 1 or given.epochs < 1 or not 0 < given.ratio < 1:
        parser.error("--seeds and --epochs must be at least 1, and --ratio between 0 and 1")

    images, labels = load_digits(return_X_y=True)
    parts = train_test_split(images.astype(np.float32) / 16, labels.astype(np.int32), test_size=0.5, random_state=0)
    train, test = Data(*parts[0::2]), Data(*parts[1::2])
    device_type = caffe2_pb2.CUDA if given.device == "cuda" else caffe2_pb2.CPU
    results: dict[float, list[list[float]]] = {0.0: [], given.ratio: []}
    with tqdm(total=2 * given.seeds * given.epochs, unit="epoch") as bar:
        for seed in range(given.seeds):
            for ratio, found in results.items():
                with core.DeviceScope(core.DeviceOption(device_type, random_seed=seed)):
                    found.append(train_and_test(train, test, ratio, given.engine, given.epochs, seed, bar))

    print(f"{len(train.labels)} training and {len(test.labels)} test images, on {given.device}, {given.engine} engine")
    print(f"mean and standard deviation over {given.seeds} seeds:")
    for ratio, found in results.items():
        losses, accuracies = zip(*found, strict=True)
        print(
            f"{f'dropout {ratio:g}' if ratio else 'no dropout':<12}"
            f" test loss {statistics.mean(losses):.3f} +/- {statistics.pstdev(losses):.3f}"
            f"   accuracy {statistics.mean(accuracies):.2%} +/- {statistics.pstdev(accuracies):.2%}"
        )


if __name__ == "__main__":
    main()
