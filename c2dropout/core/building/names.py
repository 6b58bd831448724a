"""Makes up names for nets and blobs, in a time that does not grow with how many there are."""

import operator
from collections.abc import Callable, Hashable

from c2dropout._forks import Guard
from c2dropout.proto import caffe2_pb2


class UniqueNames:
    """Gives a stem itself first, and then with the numbers from 1. It keeps one number for each stem, and no names."""

    def __init__(self, separator: str) -> None:
        self._separator = separator
        self._last: dict[str, int] = {}
        self._guard = Guard()

    def _is_taken(self, name: str) -> bool:
        stem, separator, digits = name.rpartition(self._separator)
        is_numbered = separator and digits.isascii() and digits.isdecimal() and digits[0] != "0"
        return name in self._last or bool(is_numbered and int(digits) <= self._last.get(stem, 0))

    def take(self, stem: str) -> str:
        with self._guard.lock:
            name, number = stem, self._last.get(stem, 0)
            while self._is_taken(name):
                number += 1
                name = f"{stem}{self._separator}{number}"
            self._last[stem] = number
            return name


class BlobIndex:
    """The names in a net. Each `update` reads just what is new, unless the net has shrunk."""

    def __init__(self) -> None:
        self._forget()

    def _forget(self) -> None:
        self.inputs: set[str] = set()
        self.outputs: set[str] = set()
        self.defined: set[str] = set()
        """External inputs, and operators' outputs."""
        self._counts = 0, 0, 0
        self._searched: dict[Hashable, int] = {}

    def update(self, net: caffe2_pb2.NetDef) -> None:
        counts = len(net.external_input), len(net.external_output), len(net.op)
        if counts == self._counts:
            return
        if any(map(operator.lt, counts, self._counts)):
            self._forget()
        inputs = net.external_input[self._counts[0] :]
        self.inputs.update(inputs)
        self.defined.update(inputs)
        self.outputs.update(net.external_output[self._counts[1] :])
        for definition in net.op[self._counts[2] :]:
            self.defined.update(definition.output)
        self._counts = counts

    def first_free(self, series: Hashable, is_taken: Callable[[int], bool]) -> int:
        """The least number whose name in this series is free. The search goes on from where the last one ended."""
        number = self._searched.get(series, 0)
        while is_taken(number):
            number += 1
        self._searched[series] = number
        return number
