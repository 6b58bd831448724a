"""A back end whose kernels run in runner.cc, which may be built for another architecture."""

import struct

import torch

from c2dropout.kernels import rule_for
from c2dropout.kernels.backends import structs
from c2dropout.kernels.backends.cpu import CpuBackend
from c2dropout.kernels.plans import KEY, RULE, Address


def _words(*numbers):
    return struct.pack(f"<{len(numbers)}q", *numbers)


def _string(content):
    return _words(len(content)) + content


class EmulatedBackend(CpuBackend):
    """It takes the launch that the real one would make, and sends that to the runner with its memory."""

    def __init__(self, name, process):
        super().__init__("baseline")
        self.name, self._process = name, process
        self.time_step = 0
        """The binding does not tell a call which it is."""

    def launch(self, plan, kernel, fields, cost=None):
        super().launch(plan, kernel, fields, cost)
        launch = plan.steps.pop()
        pointers = [(position, address) for position, address in launch.addresses if address.slot is not None]

        def send(rule, key, *tensors):
            job = bytearray(launch.job)
            if launch.draw_at is not None:
                values = (rule or rule_for(0.0))._asdict() | (
                    dict(seed=key.seed, counter=key.offset // 4) if key else {}
                )
                for name, (offset, kind) in structs.layout_of("cpu", "Draw").fields.items():
                    kind.pack_into(job, launch.draw_at + offset, values.get(name, 0))
            for position, address in launch.addresses:
                job[position : position + 8] = _words(address.offset + self.time_step * address.stride)
            storages = {each.untyped_storage().data_ptr(): each.untyped_storage() for each in tensors}
            regions = [torch.empty(0, dtype=torch.uint8).set_(each).numpy() for each in storages.values()]
            request = [_string(kernel.encode()), _words(torch.get_num_threads()), _string(job), _words(len(regions))]
            request += [*(_string(each.tobytes()) for each in regions), _words(len(pointers))]
            for (position, address), tensor in zip(pointers, tensors, strict=True):
                start = tensor.untyped_storage().data_ptr()
                offset = tensor.data_ptr() - start + address.offset + self.time_step * address.stride
                request.append(_words(position, list(storages).index(start), offset))
            self._process.stdin.write(b"".join(request))
            self._process.stdin.flush()
            for each in regions:
                assert self._process.stdout.readinto(each) == len(each), f"the runner ended: {self._process.wait()}"

        plan.call(send, RULE, KEY, *(Address(address.slot) for _, address in pointers))
