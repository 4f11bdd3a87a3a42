"""The trial's deadlines, records and verdicts, with a shell script in lorakiln's place. It takes a few seconds.

python tests/systems/trial_test.py
"""

import os
import sys
import tempfile
import time
import unittest
from pathlib import Path
from unittest import mock

SCRIPTS = Path(__file__).resolve().parents[2] / "scripts"
sys.path[:0] = [str(SCRIPTS), str(SCRIPTS / "speed")]

from trial import doctor, report, runner, training  # noqa: E402

PROGRAM = """#!/bin/sh
case $1 in
  hang) echo '{"first": 1}'; sleep 60 & echo $! >"$2"; wait ;;
  fail) echo 'error: no' >&2; exit 1 ;;
  doctor) echo '{"checks": [{"failure": null, "paths": [], "rejected": ["matrix units"]}]}' ;;
  *) echo '{"fine": 1}' ;;
esac
"""
CARD = {"card": "a card", "build": None, "part": "kernels", "status": "ok", "note": ""}


def record(name, program, data, **changes):
    return CARD | {"name": name, "program": program, "data": data} | changes


class Running(unittest.TestCase):
    def setUp(self):
        self.root = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.enterContext(mock.patch.object(runner, "ROOT", self.root))
        self.enterContext(mock.patch("builtins.print"))
        self.program = self.root / "programs/current/lorakiln"
        self.program.parent.mkdir(parents=True)
        self.program.write_text(PROGRAM)
        self.program.chmod(0o755)

    def trial(self, seconds=60):
        trial = runner.Trial(self.root / "out", ["current"], ["cuda", "vulkan"], rehearse=True)
        trial.begin("doctor", seconds)
        return trial

    def measure(self, trial, *words):
        return trial.measure(words[0], "current", lambda: trial.lorakiln("current", *words))

    def statuses(self):
        return [own["status"] for own in runner.read_records(self.root / "out/results.jsonl")]

    def test_a_hang_is_stopped_with_its_worker_and_leaves_time_for_the_next(self):
        trial = self.trial(4)
        self.assertEqual(self.measure(trial, "hang", self.root / "worker"), [{"first": 1}])
        self.measure(trial, "fine")
        trial.deadline = time.monotonic()
        self.measure(trial, "late")
        self.assertEqual(self.statuses(), ["unmeasured", "ok", "unmeasured"])
        worker = Path("/proc", (self.root / "worker").read_text().strip(), "stat")
        self.assertTrue(not worker.exists() or worker.read_text().split()[2] == "Z")

    def test_a_failure_ends_one_measurement_and_only_that_is_repeated(self):
        for _ in range(2):
            trial = self.trial()
            self.measure(trial, "fail")
            trial.measure("bug", "current", lambda: 1 / 0)
            self.assertEqual((self.measure(trial, "fine"), trial.failures), ([{"fine": 1}], 2))
        self.assertEqual(self.statuses(), ["failed", "failed", "ok", "failed", "failed"])
        self.program.write_text(PROGRAM + "# another build\n")
        self.measure(self.trial(), "fine")
        self.assertEqual(len(self.statuses()), 6)

    def test_a_rejected_path_fails_and_an_absent_backend_is_unmeasured(self):
        trial = self.trial()
        trial.machine.devices["cuda"] = "cuda"
        doctor.run(trial)
        text = report.text(trial.records)
        self.assertIn("| doctor, cuda, f16 | **Failed**: rejected: matrix units", text)
        self.assertIn("| doctor, vulkan, f16 | Unmeasured: there is no vulkan device", text)

    def test_the_cards_memory_is_watched_from_before_the_run(self):
        watcher = self.root / "nvidia-smi"
        watcher.write_text('#!/bin/sh\ncase "$*" in *--loop-ms*) echo 900; touch "$0.ran";; *) echo 100;; esac\n')
        watcher.chmod(0o755)
        self.enterContext(mock.patch.dict(os.environ, PATH=f"{self.root}:{os.environ['PATH']}"))
        with training.watching_memory("cuda") as used:
            while not (self.root / "nvidia-smi.ran").exists():
                time.sleep(0.01)
        self.assertEqual(used, [100 << 20, 900 << 20])


class Verdicts(unittest.TestCase):
    def test_the_targets_of_kernels(self):
        for kernel, device, path, usual, on_hopper in [
            ("matmul", "cuda", "cuBLASLt", 0.8, 0.8),
            ("matmul_input_gradient", "cuda", "tuned", 0.8, 0.5),
            ("convolution", "vulkan", "matrix units", 0.6, 0.3),
            ("attention", "cuda:1", "tuned", 0.7, 0.7),
            ("attention_gradient", "cuda", "tuned", 0.55, 0.55),
            ("attention_gradient", "vulkan", "portable", 0.4, 0.2),
            ("streaming", "vulkan", "portable", 0.8, 0.8),
            ("geglu", "cuda", "portable", None, None),
        ]:
            line = {"kernel": kernel, "device": device, "path": path}
            self.assertEqual([report.kernel_target(line, own) for own in (False, True)], [usual, on_hopper], line)

    def test_a_step_is_held_to_its_own_setting_of_pytorch_and_a_miss_has_its_profile(self):
        share = {"name": "matmul", "calls": 7, "seconds": 0.5, "flops": 1e12, "bytes": 1e9}
        counts = {"launches": 5, "waits": 2, "moved_bytes": 0, "idle_seconds": 0.1, "peak_vram_bytes": 0}
        ours = counts | {"seconds_per_step": 1.0, "breakdown": [share]}
        theirs = {"plain": {"seconds": 1.2, "bytes": 0}, "checkpointing": {"seconds": 1.6, "bytes": 0}}
        records = [record(name, "current", ours) for name in ("sdxl 1024, cuda", "sdxl 1024 --vram 3GiB, cuda")]
        peer = record("step sdxl 1024", "pytorch", theirs)
        text = report.text([*records, peer])
        for expected in ["| 1.20, missed | 1.5 |", "| 1.60, met | 1.0 |", "| matmul | 7 | 500.00 | 2 TFLOP/s |"]:
            self.assertIn(expected, text)
        # Neither another card's timing nor an earlier build's is compared.
        self.assertNotIn("1.20,", report.text([*records, peer | {"card": "another"}]))
        self.assertNotIn("1.20,", report.text([*records, peer, record("machine", "current", {}, build="later")]))


if __name__ == "__main__":
    unittest.main()
