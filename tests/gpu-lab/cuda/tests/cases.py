"""cases.py [NAME]

Small programs that use CUDA rightly or wrongly, to show that the stand-ins tell which. A fault ends
a context, so each has a process of its own. Without a name, it lists them.
"""

import ctypes
import math
import sys
from collections.abc import Callable
from ctypes import byref, c_float, c_int, c_size_t, c_uint64, c_void_p
from functools import partial
from pathlib import Path

from card import Card

SIZE = c_size_t(128)
GLOBAL_MODE = 0
A = [[float((3 * row + 5 * k) % 7 - 3) for k in range(16)] for row in range(16)]
B = [[float((k * column + k) % 5 - 2) for column in range(16)] for k in range(16)]
PRODUCT = [[sum(A[row][k] * B[k][column] for k in range(16)) for column in range(16)] for row in range(16)]


def flat(matrix: list[list[float]], by_columns: bool = False) -> list[float]:
    return [cell for line in (zip(*matrix, strict=True) if by_columns else matrix) for cell in line]


def kernel(card: Card, name: str) -> c_void_p:
    return card.compile(f"#define {name}\n" + Path(__file__).with_name("kernels.cu").read_text())


def staged(card: Card, variant: str) -> None:
    source, out = card.holding("f", [float(i) for i in range(512)]), card.memory()
    card.launch(kernel(card, f"STAGED\n#define {variant}"), 64, source, out)
    assert card.read(out, 512) == [float(i) if i < 256 or i % 4 < 2 else 0 for i in reversed(range(512))]


def tensor_cores(card: Card, name: str) -> None:
    a, b, out = card.holding("e", flat(A)), card.holding("e", flat(B, name == "WMMA")), card.holding("f", [1.0] * 256)
    card.launch(kernel(card, name), 32, a, b, out)
    assert card.read(out, 256) == [cell + 1 for cell in flat(PRODUCT, name == "WMMA")]


def lanes(card: Card) -> None:
    out = card.memory()
    card.launch(kernel(card, "LANES"), 32, out)
    collatz = [0, 1, 7, 2, 5, 8, 16, 3]
    found = card.read(out, 128)
    assert found[:96] == [496.0] * 32 + [11.0] * 32 + collatz * 4
    assert all(math.isclose(found[96 + i], math.exp(i - 16) + math.sin(i), rel_tol=1e-5) for i in range(32))


def stray(card: Card, offset: int) -> None:
    out = card.memory()
    card.launch(kernel(card, "DOUBLE"), 32, c_void_p((out.value or 0) + offset))
    card.read(out, 1)


def upload_then_launch(card: Card, waits: bool) -> None:
    target, double = card.memory(), kernel(card, "DOUBLE")
    card.call("cuMemcpyHtoDAsync_v2", target, card.pinned(bytes(c_float(3)) * 32), SIZE, card.aside)
    if waits:
        card.call("cuStreamWaitEvent", card.main, card.record(card.aside), 0)
    card.launch(double, 32, target)
    card.call("cuCtxSynchronize")
    assert card.read(target, 32) == [6.0] * 32


def launch_then_upload(card: Card, waits: bool) -> None:
    target = card.memory()
    card.launch(kernel(card, "DOUBLE"), 32, target)
    if waits:
        card.call("cuStreamWaitEvent", card.aside, card.record(card.main), 0)
    card.call("cuMemcpyHtoDAsync_v2", target, card.pinned(bytes(128)), SIZE, card.aside)
    card.call("cuCtxSynchronize")
    assert card.read(target, 32) == [0.0] * 32


def pinned_too_soon(card: Card) -> None:
    source = card.pinned(bytes(128))
    card.call("cuMemcpyHtoDAsync_v2", card.memory(), source, SIZE, card.main)
    ctypes.memset(source, 1, 128)
    card.call("cuStreamSynchronize", card.main)


def cublas(card: Card, a: c_void_p, b: c_void_p, c: c_void_p, d: c_void_p) -> None:
    """D = A B + C, with A given row by row, and C and D in f32."""
    library, handle, plan, half, single = ctypes.CDLL("libcublasLt.so"), *(c_void_p() for _ in range(4))
    side, one = c_uint64(16), byref(c_float(1))
    assert not library.cublasLtCreate(byref(handle))
    assert not library.cublasLtMatmulDescCreate(byref(plan), 68, 0)
    assert not library.cublasLtMatmulDescSetAttribute(plan, 3, byref(c_int(1)), c_size_t(4))
    assert not library.cublasLtMatrixLayoutCreate(byref(half), 2, side, side, side)
    assert not library.cublasLtMatrixLayoutCreate(byref(single), 0, side, side, side)
    operands = [one, a, half, b, half, one, c, single, d, single]
    assert not library.cublasLtMatmul(handle, plan, *operands, None, None, c_size_t(0), card.main)


def graph(card: Card) -> None:
    a, b, c = card.holding("e", flat(A)), card.holding("e", flat(B, True)), card.holding("f", [1.0] * 256)
    d, double, recording, milliseconds = card.memory(), kernel(card, "DOUBLE"), c_void_p(), c_float()
    card.call("cuStreamBeginCapture_v2", card.main, GLOBAL_MODE)
    card.launch(double, 256, c)
    cublas(card, a, b, c, d)
    card.call("cuStreamEndCapture", card.main, byref(recording))
    executable, start = card.make("cuGraphInstantiateWithFlags", recording, c_uint64(0)), card.record(card.main)
    for _ in range(2):
        card.call("cuGraphLaunch", executable, card.main)
    end = card.record(card.main)
    assert card.read(d, 256) == [cell + 4 for cell in flat(PRODUCT, True)]
    card.call("cuEventElapsedTime", byref(milliseconds), start, end)
    assert milliseconds.value > 0


def in_capture(card: Card, what: str) -> None:
    event = card.record(card.aside)
    card.call("cuStreamBeginCapture_v2", card.main, GLOBAL_MODE)
    if what == "wait":
        card.call("cuEventSynchronize", event)
    elif what == "stream":
        card.call("cuStreamWaitEvent", card.main, event, 0)
    else:
        card.memory()


# What each does, and what the stand-in must say of it, if anything.
CASES: dict[str, tuple[Callable[[Card], None], str]] = {
    "copies": (partial(staged, variant="RIGHT"), ""),
    "copies-unwaited": (partial(staged, variant="NO_WAIT"), "before the wait for its cp.async"),
    "copies-of-a-later-group": (partial(staged, variant="SHORT_WAIT"), "before the wait for its cp.async"),
    "copies-with-the-barrier-first": (partial(staged, variant="BARRIER_FIRST"), "cp.async"),
    "mma": (partial(tensor_cores, name="MMA"), ""),
    "wmma": (partial(tensor_cores, name="WMMA"), ""),
    "lanes": (lanes, ""),
    "misaligned": (partial(stray, offset=2), "a misaligned address"),
    "stray": (partial(stray, offset=4096), "an address outside all memory"),
    "upload-then-launch": (partial(upload_then_launch, waits=True), ""),
    "upload-beside-launch": (partial(upload_then_launch, waits=False), "a race between streams"),
    "launch-then-upload": (partial(launch_then_upload, waits=True), ""),
    "launch-beside-upload": (partial(launch_then_upload, waits=False), "a race between streams"),
    "pinned-too-soon": (pinned_too_soon, "the host changed pinned memory"),
    "graph": (graph, ""),
    "wait-in-capture": (partial(in_capture, what="wait"), "a wait during a capture"),
    "stream-in-capture": (partial(in_capture, what="stream"), "work outside the graph"),
    "allocation-in-capture": (partial(in_capture, what="allocation"), "an allocation during a capture"),
}

if __name__ == "__main__":
    if sys.argv[1:]:
        CASES[sys.argv[1]][0](Card())
    else:
        print(*(f"{name}\t{complaint}" for name, (_, complaint) in CASES.items()), sep="\n")
