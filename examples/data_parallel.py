"""Trains a perceptron with dropout on scikit-learn's handwritten digits, in several processes:

    torchrun --standalone --nproc-per-node 2 examples/data_parallel.py --checkpoint digits.minidb

Stop it at any time, and the same command goes on from the last epoch that it finished.
"""

import argparse
import os
from typing import Any

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from c2dropout import brew, core, data_parallel_model, model_helper, optimizer, workspace

BATCH = 32  # For each process.


def add_layers(model: model_helper.ModelHelper, loss_scale: float) -> list[Any]:
    with brew.arg_scope([brew.dropout], ratio=0.2, is_test=not model.init_params):
        hidden = brew.relu(model, brew.fc(model, brew.dropout(model, "x", "drop0"), "fc1", 64, 512), "relu1")
        scores = brew.fc(model, brew.dropout(model, hidden, "drop1"), "fc2", 512, 10)
    probabilities, loss = model.net.SoftmaxWithLoss([scores, "label"], ["prob", "loss"], scale=loss_scale)
    brew.accuracy(model, [probabilities, "label"], "accuracy")
    return [loss]


def add_optimizer(model: model_helper.ModelHelper) -> Any:
    return optimizer.build_sgd(model, 0.1, momentum=0.9, policy="inv", gamma=0.002, power=1.0)


def main() -> None:
    rank, ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    enough_gpus = workspace.NumCudaDevices() >= int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if enough_gpus else "cpu")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--checkpoint", metavar="FILE", help="written after each epoch, and read if it exists")
    given = parser.parse_args()
    on_cpu = given.device == "cpu"
    if not on_cpu and not enough_gpus:
        parser.error("each process needs a CUDA device of its own")

    images, labels = load_digits(return_X_y=True)
    images, test_images, labels, test_labels = train_test_split(
        images.astype(np.float32) / 16, labels.astype(np.int32), test_size=0.5, random_state=0
    )
    steps = len(labels) // (ranks * BATCH)
    if not steps:
        parser.error(f"there are too few images for {ranks} processes")

    number = 0 if on_cpu else int(os.environ.get("LOCAL_RANK", "0"))
    prefix = f"{'cpu' if on_cpu else 'gpu'}_{number}"
    train, test = model_helper.ModelHelper(name="train"), model_helper.ModelHelper(name="test", init_params=False)
    with core.DeviceScope(core.DeviceOption(0 if on_cpu else workspace.GpuDeviceType, number, random_seed=0)):
        for model, update in ((train, add_optimizer), (test, None)):
            data_parallel_model.Parallelize(
                model, lambda _: None, add_layers, optimizer_builder_fun=update, devices=[number], cpu_device=on_cpu
            )

        def feed(x: Any, label: Any) -> None:
            workspace.FeedBlob(f"{prefix}/x", x)
            workspace.FeedBlob(f"{prefix}/label", label)

        feed(test_images, test_labels)
        data_parallel_model.RunInitNet(train)
        data_parallel_model.RunInitNet(test)

        # Only rank 0 touches the file.
        state, keeps_file = data_parallel_model.GetCheckpointParams(train), rank == 0 and given.checkpoint
        file: dict[str, Any] = dict(db=given.checkpoint, db_type="minidb", absolute_path=True)
        if keeps_file and os.path.exists(given.checkpoint):
            workspace.RunOperatorOnce(core.CreateOperator("Load", [], state, **file))
        data_parallel_model.FinalizeAfterCheckpoint(train)

        for epoch in range(int(workspace.FetchBlob("optimizer_iteration")[0]) // steps, given.epochs):
            order = np.random.default_rng(epoch).permutation(len(labels))
            for rows in order[: steps * ranks * BATCH].reshape(steps, ranks, BATCH)[:, rank]:
                feed(images[rows], labels[rows])
                data_parallel_model.RunNet(train, 1)
            if keeps_file:
                workspace.RunOperatorOnce(core.CreateOperator("Save", state, [], **file))
            if rank == 0:
                feed(test_images, test_labels)
                data_parallel_model.RunNet(test, 1)
                accuracy = float(workspace.FetchBlob(f"{prefix}/accuracy"))
                print(f"epoch {epoch + 1} on {ranks} processes: test accuracy {accuracy:.2%}", flush=True)


if __name__ == "__main__":
    main()
