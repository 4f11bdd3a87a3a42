"""The laboratory fails when it should: on small programs, and on our kernels with a wait left out."""

import sys
from functools import partial

from .computing import TIGHT, training_command
from .lab import HERE, Check, Lab


def stand_ins(lab: Lab) -> None:
    cases = [sys.executable, "-B", HERE / "cuda/tests/cases.py"]
    for line in lab.run(*cases).clean().stdout.splitlines():
        name, complaint = line.split("\t")
        ran = lab.on_cuda(86, *cases, name)
        if complaint:
            ran.require(ran.code and any(complaint in fault for fault in ran.faults()), f"nothing said `{complaint}`")
        else:
            ran.clean()
    for name in ("copies", "mma"):
        ran = lab.on_cuda(75, *cases, name)
        ran.require(any("sm_75 lacks" in fault for fault in ran.faults()), "sm_75 took what it lacks")


def dropped(lab: Lab, what: str, kernels: str, complaint: str) -> None:
    flags = ["--rank", 8, "--device", "cuda", "--engine", "native", "--precision", "f16", *TIGHT]
    command = training_command(lab, lab.folder / "out.safetensors", *flags)
    ran = lab.on_cuda(86, *command, GPU_LAB_DROP=what, GPU_LAB_DROP_IN=kernels)
    ran.require(any(complaint in fault for fault in ran.faults()), f"nothing said `{complaint}`")
    ran.require(ran.code, "the run ended well all the same")


def control(name: str, what: str, kernels: str, complaint: str) -> Check:
    return Check(f"controls/{name}", partial(dropped, what=what, kernels=kernels, complaint=complaint), "sm_86/f16")


CHECKS = [
    Check("controls/stand-ins", stand_ins),
    control("barrier/matmul", "barrier:1", "matmul", "shared memory"),
    control("barrier/attention", "barrier:1", "attention_forward", "shared memory"),
    control("copy-wait/matmul", "copy-wait:1", "matmul", "before the wait for its cp.async"),
    control("copy-wait/attention", "copy-wait:1", "attention_forward", "before the wait for its cp.async"),
    control("stream-wait", "stream-wait", "", "a race between streams"),
]
