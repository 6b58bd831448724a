"""Fine-tunes a Hugging Face model with its batches cut in three ways, and gets one loss curve.

The task is to tell lines of Python's language reference from the same lines with their words shuffled.
"""

import argparse
import contextlib
import copy
import itertools
import random
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

import c2dropout

BATCH = 16
CUTS = {"16": [0, 16], "4 x 4": [0, 4, 8, 12, 16], "3 + 5 + 8": [0, 3, 8, 16]}


def make_batches(tokenizer: Any, steps: int) -> list[Any]:
    """A batch is padded as a whole, so that all its parts have one length."""
    chance, batches = random.Random(0), []
    lines = [words for text in topics.values() for line in text.splitlines() if len(words := line.split()) >= 10]
    for _ in range(steps):
        labels = [chance.randrange(2) for _ in range(BATCH)]
        chosen = zip(chance.sample(lines, BATCH), labels, strict=True)
        texts = [" ".join(chance.sample(words, len(words)) if label else words) for words, label in chosen]
        batch = tokenizer(texts, padding=True, truncation=True, max_length=32, return_tensors="pt")
        batches.append({**batch, "labels": torch.tensor(labels)})
    return batches


def train(model: Any, batches: list[Any], cuts: list[int], is_keyed: bool) -> list[float]:
    torch.manual_seed(0)
    optimizer, losses = torch.optim.AdamW(model.parameters(), 3e-5), []
    for step, batch in enumerate(batches):
        key, total = c2dropout.Key(1234).fold_in(step), 0.0
        for first, end in itertools.pairwise(cuts):
            part = {name: each[first:end].to(model.device) for name, each in batch.items()}
            with c2dropout.keyed(key, samples=range(first, end)) if is_keyed else contextlib.nullcontext():
                loss = model(**part).loss * (end - first) / BATCH
            loss.backward()
            total += loss.item()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(total)
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a hub's name, or a folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    given = parser.parse_args()
    if given.steps < 1:
        parser.error("--steps must be at least 1")

    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(given.model).to(given.device).train()
    batches = make_batches(transformers.AutoTokenizer.from_pretrained(given.model), given.steps)
    c2dropout.accelerate()
    for is_keyed in (False, True):
        curves = torch.tensor([train(copy.deepcopy(model), batches, each, is_keyed) for each in CUTS.values()])
        print(f"\n{'With' if is_keyed else 'Without'} keyed()\nstep", *(f"{name:>10}" for name in CUTS))
        for step, losses in enumerate(curves.T.tolist()):
            print(f"{step:4}", *(f"{loss:10.5f}" for loss in losses))
        print(f"The curves differ by at most {(curves.amax(0) - curves.amin(0)).max():.1e}")


if __name__ == "__main__":
    main()
