"""Trains a character language model of stacked LSTMs on a text file, with and without dropout."""

import argparse
import codecs
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from c2dropout import brew, core, model_helper, optimizer, rnn_cell, workspace
from c2dropout.initializers import ExternalInitializer, Initializer
from c2dropout.proto import caffe2_pb2

EMBEDDING = 32
VALIDATION_SHARE = 0.1
DEFAULT_LENGTH = 40_000
# UTF-32's marks come first, since one of them starts with UTF-16's.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


def guess_encoding(data: bytes) -> str:
    for mark, encoding in BYTE_ORDER_MARKS.items():
        if data.startswith(mark):
            return encoding
    # In UTF-16 without a mark, Latin letters and spaces put zeros in every other byte.
    even, odd = data[0::2].count(0), data[1::2].count(0)
    if max(even, odd) > max(len(data) / 20, 10 * min(even, odd)):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def read_text(path: Path, encoding: str | None) -> str:
    """The file's characters, with every kind of line ending as a newline. Raises ValueError with a reason."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    encoding = encoding or guess_encoding(data)
    try:
        lenient = data.decode(encoding, errors="replace")
    except LookupError:
        raise ValueError(f"{encoding} is not a text encoding that Python knows") from None
    if "\0" in lenient or len(re.findall("[\x01-\x08\x0e-\x19\x1c-\x1f]", lenient)) > len(lenient) / 100:
        raise ValueError(f"{path} is a binary file; save it as plain text")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not {encoding} text (see byte {error.start}); name its encoding, as in --encoding cp1252"
        ) from None
    return re.sub("\r\n?", "\n", text.removeprefix("\ufeff"))


def python_manual() -> str:
    """A short text, which a model without dropout soon learns by heart."""
    from pydoc_data.topics import topics

    # Topics repeat each other's paragraphs, which would leak training text into the validation text.
    paragraphs = (" ".join(part.split()) for _, topic in sorted(topics.items()) for part in topic.split("\n\n"))
    return "\n".join(dict.fromkeys(paragraphs))[:DEFAULT_LENGTH]


def windows(codes: Any, steps: int, batch: int) -> Iterator[Any]:
    """Blocks [steps + 1, batch]. Each column carries on from the same column of the block before."""
    columns = codes[: len(codes) // batch * batch].reshape(batch, -1).T
    for start in range(0, len(columns) - steps, steps):
        yield columns[start : start + steps + 1]


def state_names(given: argparse.Namespace) -> list[str]:
    return [f"{state}_{layer}" for layer in range(given.layers) for state in ("hidden", "cell")]


def build(given: argparse.Namespace, alphabet: int, dropout: bool, is_test: bool) -> model_helper.ModelHelper:
    model = model_helper.ModelHelper(name="validate" if is_test else "train", init_params=not is_test)
    fill = ExternalInitializer() if is_test else Initializer("GaussianFill")
    embedded = model.net.Gather(
        [model.create_param("embedding", [alphabet, EMBEDDING], fill), "characters"], "embedded"
    )
    cells = [
        rnn_cell.DropoutCell(
            rnn_cell.LSTMCell(given.width if layer else EMBEDDING, given.width, 0.0, False, name="lstm"),
            dropout_ratio=given.ratio if dropout else None,
            state_dropout_ratio=given.state_ratio if dropout else None,
            variational=given.variational,
            use_cudnn=given.engine == "CUDNN",
            is_test=is_test,
        )
        for layer in range(given.layers)
    ]
    stack = rnn_cell.MultiRNNCell(cells, name="stack", forward_only=is_test)
    output, states = stack.apply_over_sequence(model, embedded, None, state_names(given))
    scores = brew.fc(model, output, "scores", given.width, alphabet, axis=2)
    _, loss = model.net.SoftmaxWithLoss([scores, "next_characters"], ["probabilities", "loss"], axis=2)
    if not is_test:
        model.AddGradientOperators([loss])
        optimizer.build_sgd(model, given.rate, max_gradient_norm=0.5)
    # The next block starts from where this one ended.
    for last, initial in zip(states[1::2], state_names(given), strict=True):
        model.net.Copy(last, initial)
    return model


def reset_states(given: argparse.Namespace) -> None:
    for name in state_names(given):
        workspace.FeedBlob(name, np.zeros((1, given.batch, given.width), np.float32))


def run_epoch(given: argparse.Namespace, net: core.Net, blocks: list[Any], bar: Any) -> float:
    """The mean loss, in bits per character."""
    reset_states(given)
    total = 0.0
    for block in blocks:
        workspace.FeedBlob("characters", block[:-1])
        workspace.FeedBlob("next_characters", block[1:].ravel())
        workspace.RunNet(net)
        total += float(workspace.FetchBlob("loss"))
        bar.update()
    return total / len(blocks) / math.log(2)


def train(
    given: argparse.Namespace, alphabet: int, parts: list[list[Any]], dropout: bool, bar: Any
) -> list[list[float]]:
    """The training and validation loss of each epoch."""
    workspace.ResetWorkspace()
    models = [build(given, alphabet, dropout, is_test) for is_test in (False, True)]
    workspace.RunNetOnce(models[0].param_init_net)
    reset_states(given)
    for model in models:
        workspace.CreateNet(model.net, input_blobs=["characters", "next_characters"], cuda_graph=given.device == "cuda")
    losses = []
    for _ in range(given.epochs):
        losses.append([run_epoch(given, model.net, blocks, bar) for model, blocks in zip(models, parts, strict=True)])
        bar.set_postfix(dropout=dropout, validation=f"{losses[-1][1]:.3f}")
    return losses


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="a text file; by default, part of Python's own manual")
    parser.add_argument("--encoding", help="the file's encoding, if it is not UTF-8, UTF-16 or UTF-32")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if workspace.has_gpu_support else "cpu")
    parser.add_argument("--engine", choices=["DEFAULT", "CUDNN"], default="DEFAULT")
    parser.add_argument("--ratio", type=float, default=0.3, help="dropout on each layer's output")
    parser.add_argument("--state-ratio", type=float, default=0.0, help="dropout on the state that the gates read")
    parser.add_argument("--variational", action="store_true", help="keep each mask for all the steps of a block")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--steps", type=int, default=32, help="characters in a block")
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--rate", type=float, default=4.0, help="the learning rate")
    parser.add_argument("--seed", type=int, default=0)
    return parser


def main() -> None:
    parser = make_parser()
    given = parser.parse_args()
    if given.device == "cuda" and not workspace.has_gpu_support:
        parser.error("torch finds no CUDA device")
    if min(given.layers, given.width, given.steps, given.batch, given.epochs) < 1:
        parser.error("--layers, --width, --steps, --batch and --epochs must be at least 1")
    if not (0 <= given.ratio < 1 and 0 <= given.state_ratio < 1):
        parser.error("--ratio and --state-ratio must be at least 0, and less than 1")
    if not (0 < given.rate < math.inf and 0 <= given.seed < 2**32):
        parser.error("--rate must be positive, and --seed between 0 and 2^32 - 1")
    try:
        text = python_manual() if given.text is None else read_text(given.text, given.encoding)
    except ValueError as error:
        parser.error(str(error))
    held_out = int(len(text) * VALIDATION_SHARE)
    if held_out < (block_size := (given.steps + 1) * given.batch):
        parser.error(
            f"the text has {len(text)} characters, but needs {math.ceil(block_size / VALIDATION_SHARE)}; "
            "use a longer one, or a smaller --batch or --steps"
        )

    alphabet, codes = np.unique([ord(character) for character in text], return_inverse=True)
    parts = [list(windows(part, given.steps, given.batch)) for part in np.split(codes.astype(np.int32), [-held_out])]
    option = core.DeviceOption(caffe2_pb2.CUDA if given.device == "cuda" else caffe2_pb2.CPU, random_seed=given.seed)
    with tqdm(total=2 * given.epochs * sum(map(len, parts)), unit="block") as bar, core.DeviceScope(option):
        results = {dropout: train(given, len(alphabet), parts, dropout, bar) for dropout in (False, True)}

    print(f"{len(text)} characters of {len(alphabet)} kinds, on {given.device}, {given.engine} engine")
    print(f"loss in bits per character after {given.epochs} epochs, with the last tenth of the text for validation:")
    for dropout, losses in results.items():
        (training, validation), best = losses[-1], min(loss for _, loss in losses)
        print(
            f"{f'dropout {given.ratio:g}' if dropout else 'no dropout':<12}"
            f" training {training:.3f}   validation {validation:.3f}   best validation {best:.3f}"
        )


if __name__ == "__main__":
    main()
