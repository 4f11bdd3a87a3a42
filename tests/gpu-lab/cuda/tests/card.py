"""CUDA's driver and compiler, called from Python. This works only under `cuda/run`."""

import ctypes
import os
import struct
from ctypes import byref, c_size_t, c_void_p

NON_BLOCKING = 1


class DriverError(Exception):
    pass


class Card:
    def __init__(self) -> None:
        self.driver = ctypes.CDLL("libcuda.so")
        self.call("cuCtxSetCurrent", self.make("cuDevicePrimaryCtxRetain", 0))
        self.main, self.aside = (self.make("cuStreamCreate", NON_BLOCKING) for _ in range(2))

    def call(self, name: str, *arguments: object) -> None:
        if code := getattr(self.driver, name)(*arguments):
            raise DriverError(f"{name} gave {code}")

    def make(self, name: str, *arguments: object) -> c_void_p:
        made = c_void_p()
        self.call(name, byref(made), *arguments)
        return made

    def memory(self, size: int = 4096) -> c_void_p:
        return self.make("cuMemAlloc_v2", c_size_t(size))

    def pinned(self, data: bytes) -> c_void_p:
        start = self.make("cuMemAllocHost_v2", c_size_t(len(data)))
        ctypes.memmove(start, data, len(data))
        return start

    def holding(self, kind: str, values: list[float]) -> c_void_p:
        """Memory with these values, of a kind that `struct` names."""
        data = struct.pack(f"{len(values)}{kind}", *values)
        start = self.memory(len(data))
        self.call("cuMemcpyHtoDAsync_v2", start, data, c_size_t(len(data)), self.main)
        self.call("cuStreamSynchronize", self.main)
        return start

    def read(self, start: c_void_p, count: int, kind: str = "f") -> list[float]:
        data = ctypes.create_string_buffer(count * struct.calcsize(kind))
        self.call("cuMemcpyDtoHAsync_v2", data, start, c_size_t(len(data)), self.main)
        return list(struct.unpack(f"{count}{kind}", data.raw))

    def record(self, stream: c_void_p) -> c_void_p:
        event = self.make("cuEventCreate", 0)
        self.call("cuEventRecord", event, stream)
        return event

    def compile(self, source: str, arch: int = 86) -> c_void_p:
        nvrtc, program, size = ctypes.CDLL("libnvrtc.so"), c_void_p(), c_size_t()
        options = [
            f"--gpu-architecture=sm_{arch}".encode(),
            f"--include-path={os.environ['CUDA_PATH']}/include".encode(),
        ]
        nvrtc.nvrtcCreateProgram(byref(program), source.encode(), None, 0, None, None)
        what = "ProgramLog" if nvrtc.nvrtcCompileProgram(program, 2, (ctypes.c_char_p * 2)(*options)) else "PTX"
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, text)
        assert what == "PTX", text.value.decode()
        return self.make("cuModuleGetFunction", self.make("cuModuleLoadData", text), b"kernel")

    def launch(self, kernel: c_void_p, threads: int, *buffers: c_void_p) -> None:
        arguments = (c_void_p * len(buffers))(*map(ctypes.addressof, buffers))
        self.call("cuLaunchKernel", kernel, 1, 1, 1, threads, 1, 1, 4096, self.main, arguments, None)
