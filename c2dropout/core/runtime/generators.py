"""The torch generators that a net's operators own, and their states as bytes."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from c2dropout.kernels import Key

_CUDA_STATE_BYTES = 16


def as_bytes(generator: torch.Generator) -> bytes:
    return generator.get_state().numpy().tobytes()


def _restored(generator: torch.Generator, content: bytes, kind: str) -> torch.Generator:
    try:
        return generator.set_state(torch.from_numpy(np.frombuffer(content, np.uint8).copy()))
    except RuntimeError as error:
        raise ValueError(f"the dropout state holds a damaged {kind} generator ({error})") from None


@dataclass
class Fill:
    """The generator of one random fill."""

    output_name: str
    generator: torch.Generator
    replica: int | None

    def mark_from(self, content: bytes) -> Tensor:
        """The state that lets this generator go on from a saved one.

        The CPU's and a GPU's cannot continue each other, so there the saved state seeds a new sequence.
        """
        trial = torch.Generator(self.generator.device)
        if (len(content) == _CUDA_STATE_BYTES) != (trial.device.type == "cuda"):
            return trial.manual_seed(int.from_bytes(hashlib.sha256(content).digest()[:8], "little")).get_state()
        return _restored(trial, content, "fill").get_state()


class Twisters:
    """One operator's Mersenne Twisters. The original has one for each step of a recurrent net, all seeded alike."""

    def __init__(self, seed: int, replica: int | None = None) -> None:
        self.seed, self.replica = seed, replica
        self.generators: list[torch.Generator] = []

    def at(self, step: int) -> torch.Generator:
        while len(self.generators) <= step:
            self.generators.append(torch.Generator().manual_seed(self.seed))
        return self.generators[step]

    def get_state(self) -> dict[str, Any]:
        return {"seed": self.seed, "steps": [as_bytes(each) for each in self.generators]}

    @staticmethod
    def from_state(saved: Mapping[str, Any]) -> "Twisters":
        made = Twisters(Key(saved["seed"]).seed)
        made.generators = [_restored(torch.Generator(), content, "MT19937") for content in saved["steps"]]
        return made
