"""Runs commands under a deadline, and writes down each measurement as it ends."""

import contextlib
import hashlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

# The unpacked bundle, which mirrors the repository.
ROOT = Path(__file__).resolve().parents[2]
PYTORCH = "pytorch"
Json = dict[str, Any]


class Failed(Exception):
    """`data` is whatever had been measured by then."""

    status = "failed"

    def __init__(self, cause: str, data: Any = None) -> None:
        super().__init__(cause)
        self.data = data


class Unmeasured(Failed):
    """The machine lacks something, or the time ran out."""

    status = "unmeasured"


@dataclass
class Machine:
    card: str = "no card"
    # By backend, the name that `--device` takes, or else why there is none.
    devices: dict[str, str] = field(default_factory=dict)
    absent: dict[str, str] = field(default_factory=dict)
    # What lorakiln needs in its environment to find them.
    environment: dict[str, str] = field(default_factory=dict)
    free_bytes: int = 0
    torch_device: str = "cpu"
    # Bundled packages that are not installed.
    python_path: list[str] = field(default_factory=list)


class Once:
    """Work that is done when it is first needed, if it ever is. Each caller gets its result or its failure."""

    def __init__(self, work: Callable[[], Any]) -> None:
        self.work = work
        self.lock = threading.Lock()
        self.outcome: Future[Any] = Future()

    def __call__(self) -> Any:
        with self.lock:
            if not self.outcome.done():
                try:
                    self.outcome.set_result(self.work())
                except Exception as error:
                    self.outcome.set_exception(error)
        return self.outcome.result()


def read_records(file: Path) -> list[Json]:
    """A line that was cut off by the machine's end is passed over."""
    records = []
    for line in file.read_text("utf-8").splitlines() if file.exists() else ():
        with contextlib.suppress(json.JSONDecodeError):
            records.append(json.loads(line))
    return records


class Trial:
    def __init__(self, out: Path, programs: list[str], backends: list[str], rehearse: bool) -> None:
        self.out = out
        self.programs = programs
        self.backends = backends
        self.rehearse = rehearse
        self.machine = Machine()
        self.part = ""
        self.deadline = 0.0
        self.patience = 0.0
        self.builds = {label: hashlib.sha256(self.program(label).read_bytes()).hexdigest()[:12] for label in programs}
        self.records = read_records(out / "results.jsonl")
        self.lock = threading.Lock()
        self.failures = 0
        out.mkdir(parents=True, exist_ok=True)

    def begin(self, part: str, seconds: float) -> None:
        """One command may take half of a part's time, so that a hang does not cost all of it."""
        self.part = part
        self.deadline = time.monotonic() + seconds
        self.patience = seconds / 2

    def program(self, label: str) -> Path:
        return ROOT / "programs" / label / "lorakiln"

    def device(self, backend: str) -> str:
        if backend not in self.machine.devices:
            raise Unmeasured(self.machine.absent.get(backend, f"there is no {backend} device"))
        return self.machine.devices[backend]

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        """On the disk, as the system's own temporary folder may be in memory."""
        with tempfile.TemporaryDirectory(dir=ROOT) as folder:
            yield Path(folder)

    def append(self, file: str, text: str) -> None:
        with self.lock, (self.out / file).open("a", encoding="utf-8") as to:
            to.write(text + "\n")

    def run(self, words: Sequence[object], environment: dict[str, str], patient: bool = False) -> list[Json]:
        """The JSON objects that the command prints."""
        line = [str(word) for word in words]
        began = time.monotonic()
        if began >= self.deadline:
            raise Unmeasured("the part's time ran out before it")
        self.append("log.txt", f"$ {' '.join(line)}")
        with self.scratch() as folder:
            variables = os.environ | {"TMPDIR": str(folder)} | environment
            with (folder / "out").open("wb") as out, (folder / "err").open("wb") as err:
                process = subprocess.Popen(
                    line, stdin=subprocess.DEVNULL, stdout=out, stderr=err, env=variables, process_group=0
                )
            status = self.wait(process, float("inf") if patient else began + self.patience)
            objects = [record for record in read_records(folder / "out") if isinstance(record, dict)]
            said = (folder / "err").read_text("utf-8", "replace").strip()
        seconds = time.monotonic() - began
        self.append("log.txt", f"# status {status} after {seconds:.1f} s: {' '.join(line[1:])}\n{said[-6000:]}\n")
        if status is None:
            raise Unmeasured(f"it was stopped after {seconds:.0f} s", objects)
        if status:
            raise Failed(f"status {status}: {' '.join(said.splitlines()[-2:])[-400:]}", objects)
        return objects

    def wait(self, process: "subprocess.Popen[bytes]", limit: float) -> int | None:
        """`None` if it had to be stopped, with its workers."""
        try:
            while process.poll() is None and time.monotonic() < min(limit, self.deadline):
                time.sleep(0.02)
            return process.poll()
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()

    def environment(self, label: str) -> dict[str, str]:
        return self.machine.environment | {"LORAKILN_CACHE": str(ROOT / "cache" / label), "HF_HUB_OFFLINE": "1"}

    def lorakiln(self, label: str, *words: object, patient: bool = False, variables: Json | None = None) -> list[Json]:
        return self.run([self.program(label), *words, "--json"], self.environment(label) | (variables or {}), patient)

    def python(self, script: str, *words: object, patient: bool = False, variables: Json | None = None) -> list[Json]:
        path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), *self.machine.python_path]))
        usual = {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
        # On tiny tensors, more threads only wait for each other.
        usual |= {"OMP_NUM_THREADS": "1"} if self.rehearse else {}
        return self.run([sys.executable, ROOT / "scripts" / script, *words], usual | (variables or {}), patient)

    def identity(self, name: str, label: str) -> Json:
        card = f"A rehearsal on {self.machine.card}" if self.rehearse else self.machine.card
        return {"card": card, "name": name, "program": label, "build": self.builds.get(label)}

    def earlier(self, name: str, label: str) -> Json | None:
        """A good result of the same build on the same kind of card."""
        wanted = (self.identity(name, label) | {"status": "ok"}).items()
        return next((record for record in reversed(self.records) if wanted <= record.items()), None)

    def measure(self, name: str, label: str, work: Callable[[], Any]) -> Any:
        """Whatever goes wrong in `work` ends only this measurement."""
        if record := self.earlier(name, label):
            return record["data"]
        began = time.monotonic()
        status = "ok"
        note = ""
        try:
            data = work()
        except Failed as failure:
            status = failure.status
            note = str(failure)
            data = failure.data
        except Exception as error:
            status = "failed"
            note = f"the trial itself failed: {error!r}"
            data = None
            self.append("log.txt", traceback.format_exc())
        self.record(name, label, status, note, data, time.monotonic() - began)
        return data

    def record(self, name: str, label: str, status: str, note: str, data: Any, seconds: float) -> None:
        outcome = {"part": self.part, "status": status, "note": note, "seconds": round(seconds, 1), "data": data}
        record = self.identity(name, label) | outcome
        self.append("results.jsonl", json.dumps(record))
        with self.lock:
            self.records.append(record)
            self.failures += status == "failed" and label != "baseline"
            print(f"{status:10} {seconds:4.0f} s  {name} ({label}){note and ': '}{note}", flush=True)

    def side_by_side(self, jobs: Sequence[Callable[[], object]], bytes_each: int) -> None:
        """For checks and never for timings. Most of their time goes to compiling kernels, on one core each."""
        lanes = max(1, min(len(os.sched_getaffinity(0)) // 2, self.machine.free_bytes // bytes_each))
        with ThreadPoolExecutor(lanes) as pool:
            try:
                list(pool.map(lambda job: job(), jobs))
            except BaseException:
                self.deadline = 0.0
                raise
