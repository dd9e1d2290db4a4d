"""Receives each launch from a debug build of the provider, checks its source, and runs it on the host."""

import ast
import ctypes
import mmap
import subprocess
import traceback
from dataclasses import dataclass

import numpy as np
import ort_mlx

from .source import HERE, POSITIONS, Source, dtype

THREADGROUP_MEMORY = 32 << 10
# Room for each buffer, most of which is never touched. A stray access within it is reported.
SLOT = 1 << 28
COMPILE = [
    "g++",
    "-std=c++20",
    "-O1",
    "-fPIC",
    f"-I{HERE}",
    "-Wall",
    "-Werror",
    "-Wno-unknown-pragmas",
    "-Wno-unused",
]
Address = ctypes.c_void_p


class Buffer(ctypes.Structure):
    _fields_ = [
        ("name", ctypes.c_char_p),
        ("start", Address),
        *((it, ctypes.c_int64) for it in ("size", "is_output", "bytes_read")),
    ]


class HostLaunch(ctypes.Structure):
    _fields_ = [
        *((it, Address) for it in ("kernel", "arguments", "buffers")),
        ("buffer_count", ctypes.c_int),
        ("ranges", Address * 4),
    ]


@dataclass
class Tensor:
    name: str
    type: str
    shape: list
    strides: list
    address: int

    def extent(self):
        """The offset of the lowest byte from `address`, and the bytes from there to the highest."""
        reach, size = (np.array(self.shape) - 1) * self.strides, dtype(self.type).size
        return int(reach[reach < 0].sum()) * size, int(np.abs(reach).sum() + 1) * size


@dataclass
class Record:
    kernel: str
    source: str
    values_read: int


class Runner:
    def __init__(self, folder):
        self.folder, self.libraries = folder, {}
        self.findings, self.launches = [], []
        # A text, and what replaces it in every kernel's source.
        self.mutation = None
        subprocess.run([*COMPILE, "-shared", HERE / "host.cpp", "-o", folder / "host.so"], check=True)
        self.run = ctypes.CDLL(folder / "host.so").run
        self.run.restype = ctypes.c_char_p
        self.callback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p)(self.receive)
        ctypes.CDLL(ort_mlx.get_library_path()).ort_mlx_install_kernel_runner(self.callback)

    def receive(self, literal):
        try:
            self.launch(*ast.literal_eval(literal.decode()))
        except Exception:  # noqa: BLE001
            self.findings.append(traceback.format_exc())
            return 1
        return 0

    def library(self, source):
        if source.text not in self.libraries:
            assert not (errors := source.address_space_errors()), errors
            stem = self.folder / f"kernel{len(list(self.folder.glob('*.o')))}"
            compiled = subprocess.run(
                [*COMPILE, "-fsanitize=thread", "-c", "-xc++", "-", "-o", f"{stem}.o"],
                input=source.for_the_host(),
                text=True,
                capture_output=True,
                check=False,
            )
            assert compiled.returncode == 0, compiled.stderr
            subprocess.run(
                ["g++", "-shared", f"{stem}.o", self.folder / "host.so", "-o", f"{stem}.so"], check=True
            )
            self.libraries[source.text] = ctypes.CDLL(f"{stem}.so")
        return self.libraries[source.text]

    def launch(self, text, settings, inputs, outputs, groups, threads):
        name, header, body = text
        if self.mutation:
            header, body = header.replace(*self.mutation), body.replace(*self.mutation)
        source = Source(name, header, body, settings, inputs, outputs)
        library, shared = self.library(source), (Address * 2)()
        library.find_static_memory(shared)
        assert shared[1] - shared[0] <= THREADGROUP_MEMORY

        inputs, outputs = ([Tensor(*it) for it in side] for side in (inputs, outputs))
        tensors = inputs + outputs
        arena = mmap.mmap(-1, SLOT * len(tensors), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        base, buffers, arguments = (
            ctypes.addressof(ctypes.c_char.from_buffer(arena)),
            (Buffer * len(tensors))(),
            {},
        )
        for index, tensor in enumerate(tensors):
            (low, size), start = tensor.extent(), base + index * SLOT + SLOT // 2
            ctypes.memmove(start, tensor.address + low, size)
            buffers[index] = Buffer(tensor.name.encode(), start, size, index >= len(inputs), 0)
            arguments[tensor.name] = Address(start - low)
            arguments[f"{tensor.name}_shape"] = (ctypes.c_int * len(tensor.shape))(*tensor.shape)
            arguments[f"{tensor.name}_strides"] = (ctypes.c_int64 * len(tensor.shape))(*tensor.strides)
        ordered = [
            ctypes.cast(arguments[name], Address) for _, name in source.parameters if name not in POSITIONS
        ]
        pointers = (Address * len(ordered))(*ordered)
        addresses = (ctypes.cast(it, Address) for it in (library.enter, pointers, buffers))
        launch = HostLaunch(*addresses, len(tensors), (base, base + len(arena), *shared))
        finding = self.run(ctypes.byref(launch), groups, threads).decode()
        assert not finding, f"{name}: {finding}"

        for tensor, buffer in zip(outputs, buffers[len(inputs) :]):
            ctypes.memmove(tensor.address, buffer.start, buffer.size)
        values = sum(buffer.bytes_read // dtype(it.type).size for it, buffer in zip(inputs, buffers))
        self.launches.append(Record(name, source.text, values))
