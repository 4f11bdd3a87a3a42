"""Turns the results into tables of ratios and targets, with a profile of each row that misses."""

from dataclasses import dataclass, field

from rows import PORTABLE_TARGET, ROWS, START_UP_TARGET

from .runner import PYTORCH, Json
from .timing import PORTABLE_NAME, START_UP_NAME

GIB = 1 << 30
CHECKS = ("doctor", "parity", "parity-wide", "demo", "sdxl")


def kernel_target(line: Json, is_hopper: bool) -> float | None:
    """The least ratio to PyTorch's speed on CUDA, or for streaming to the link's pinned speed."""
    kernel = line["kernel"]
    is_cuda = line["device"].startswith("cuda")
    if kernel == "streaming":
        return 0.8
    if kernel.startswith(("matmul", "convolution")):
        on_cuda = 0.5 if is_hopper and "cublas" not in line["path"].lower() else 0.8
        on_vulkan = 0.6
    elif kernel.startswith("attention"):
        on_cuda = 0.7 if kernel == "attention" else 0.55
        on_vulkan = 0.4
    else:
        return None
    return on_cuda if is_cuda else on_vulkan / (2 if is_hopper else 1)


def table(head: list[str], rows: list[list[str]]) -> list[str]:
    lines = ["| " + " | ".join(cell.replace("|", "/") for cell in cells) + " |" for cells in [head, *rows]]
    return [lines[0], "|" + "---|" * len(head), *lines[1:], ""]


def rate(work: Json, seconds: float) -> str:
    """Kernels that multiply little are bound by memory."""
    if work.get("flops") and work["flops"] > 10 * work["bytes"]:
        return f"{work['flops'] / seconds / 1e12:.3g} TFLOP/s"
    return f"{work['bytes'] / seconds / 1e9:.3g} GB/s"


def step_profile(timing: Json) -> list[str]:
    counts = f"{timing['launches']} launches, {timing['waits']} waits, {timing['moved_bytes'] / GIB:.2f} GiB moved"
    shares = [
        [share["name"], str(share["calls"]), f"{1000 * share['seconds']:.2f}", rate(share, share["seconds"])]
        for share in timing["breakdown"]
        if share["seconds"]
    ]
    idle = f"{1000 * timing['idle_seconds']:.1f} ms outside kernels"
    return [f"{counts}, {idle}.", "", *table(["Part", "Calls", "ms", "Rate"], shares)]


def kernel_profile(line: Json, theirs: Json) -> list[str]:
    seconds = line["seconds"]
    rates = f"{line['flops'] / seconds / 1e12:.3g} TFLOP/s and {line['bytes'] / seconds / 1e9:.3g} GB/s"
    peer = f"PyTorch's {theirs['path']} takes {1e6 * theirs['seconds']:.1f} µs"
    return [f"It takes {1e6 * seconds:.1f} µs by {line['path']}, at {rates}. {peer}.", ""]


@dataclass
class Report:
    """Of one card. A later result replaces an earlier one, unless it measured nothing, and a later build all."""

    records: dict[tuple[str, str], Json] = field(default_factory=dict)
    misses: list[str] = field(default_factory=list)
    verdicts: list[str] = field(default_factory=list)

    def add(self, record: Json) -> None:
        key = (record["name"], record["program"])
        for other, earlier in list(self.records.items()):
            if earlier["program"] == record["program"] and earlier["build"] != record["build"]:
                del self.records[other]
        if key not in self.records or record["status"] != "unmeasured":
            self.records[key] = record

    def data(self, name: str, program: str = "current") -> Json:
        record = self.records.get((name, program))
        return record["data"] if record and record["status"] == "ok" else {}

    def lines(self, name: str, program: str) -> list[Json]:
        """Also those that came before a failure."""
        return [line for line in self.records.get((name, program), {}).get("data") or () if "seconds" in line]

    def judge(self, name: str, ratio: float | None, target: float | None, profile: list[str]) -> list[str]:
        """The last two cells of a row."""
        if target is None:
            return ["" if ratio is None else f"{ratio:.2f}", ""]
        verdict = "unmeasured" if ratio is None else "met" if ratio >= target else "missed"
        self.verdicts.append(verdict)
        if verdict == "missed":
            self.misses += [f"#### {name}: {ratio:.2f} against {target}", "", *profile]
        return [verdict if ratio is None else f"{ratio:.2f}, {verdict}", str(target)]

    def torch(self) -> Json:
        return dict((self.data("machine") or self.data("machine", "baseline")).get("torch", {}))

    def checks(self) -> list[str]:
        def cell(record: Json | None) -> str:
            if not record or record["status"] == "ok":
                return f"Passed. {record['data']['summary']}" if record else ""
            return f"**Failed**: {record['note']}" if record["status"] == "failed" else f"Unmeasured: {record['note']}"

        found = [
            (CHECKS.index(record["part"]), record["name"])
            for record in self.records.values()
            if record["part"] in CHECKS
        ]
        names = [name for _, name in sorted(set(found))]
        rows = [
            [name, *(cell(self.records.get((name, program))) for program in ("current", "baseline"))] for name in names
        ]
        return table(["Check", "This build", "Baseline"], rows) if rows else ["No check has run.", ""]

    def kernels(self) -> list[str]:
        rows = []
        is_hopper = self.torch().get("capability", [0])[0] == 9
        for backend in ("cuda", "vulkan", "cpu"):
            lines, peers = (self.lines(f"kernels, {backend}", program) for program in ("current", PYTORCH))
            if not lines and backend != "cpu":
                rows.append([f"All, {backend}", "", "", "", *self.judge("", None, 0, [])[:1], ""])
            for line in lines:
                same = [
                    peer for peer in peers if all(peer[key] == line[key] for key in ("kernel", "shape", "precision"))
                ]
                name = f"{line['kernel']} {'×'.join(map(str, line['shape']))}, {backend}, {line['precision']}"
                ratio = same[0]["seconds"] / line["seconds"] if same else None
                profile = kernel_profile(line, same[0]) if same else []
                speeds = [rate(line, line["seconds"]), rate(line, same[0]["seconds"]) if same else ""]
                rows.append(
                    [name, line["path"], *speeds, *self.judge(name, ratio, kernel_target(line, is_hopper), profile)]
                )
        return table(["Kernel", "Path", "lorakiln", "PyTorch", "Ratio", "Target"], rows)

    def steps(self) -> list[str]:
        def cell(seconds: float | None, memory: float = 0) -> str:
            return "" if seconds is None else f"{seconds:.4f} s" + (f", {memory / GIB:.2f} GiB" if memory else "")

        def lorakiln_cells(name: str) -> list[str]:
            timings = (self.data(name, program) for program in ("current", "baseline"))
            return [cell(timing.get("seconds_per_step"), timing.get("peak_vram_bytes", 0)) for timing in timings]

        rows = []
        for row in (row for row in ROWS if row.device != "cpu"):
            ours = self.data(row.name)
            theirs = row.counted(self.data(row.peer, PYTORCH))
            ratio = theirs["seconds"] / ours["seconds_per_step"] if ours and theirs else None
            ran = self.records.get((row.peer, PYTORCH), {}).get("status") == "ok"
            peer = cell(theirs["seconds"], theirs["bytes"]) if theirs else "Out of memory" if ran else ""
            verdict = self.judge(row.name, ratio, row.target, step_profile(ours) if ours else [])
            rows.append([row.name, *lorakiln_cells(row.name), peer, *verdict])

        ours = self.data(PORTABLE_NAME)
        peak = self.torch().get("f32_peak")
        ratio = ours["flops"] / ours["seconds_per_step"] / peak if ours and peak else None
        verdict = self.judge(PORTABLE_NAME, ratio, PORTABLE_TARGET, step_profile(ours) if ours else [])
        against = f"An f32 peak of {peak / 1e12:.1f} TFLOP/s" if peak else ""
        rows.append([PORTABLE_NAME, *lorakiln_cells(PORTABLE_NAME), against, *verdict])

        ours = self.data(START_UP_NAME)
        before = self.data(START_UP_NAME, "baseline")
        ratio = ours["pytorch"] / ours["lorakiln"] if ours else None
        profile = [f"PyTorch spends {ours['after_imports']:.2f} s after its imports.", ""] if ours else []
        times = map(cell, [ours.get("lorakiln"), before.get("lorakiln"), ours.get("pytorch")])
        rows.append([START_UP_NAME, *times, *self.judge(START_UP_NAME, ratio, START_UP_TARGET, profile)])
        return table(["Step", "This build", "Baseline", "PyTorch", "Ratio", "Target"], rows)

    def text(self, card: str) -> str:
        tables = ["### Checks", "", *self.checks(), "### Kernels", "", *self.kernels(), "### Steps", "", *self.steps()]
        timings = [
            record for record in self.records.values() if record["part"] not in CHECKS and record["status"] != "ok"
        ]
        causes = [
            f"- {record['name']} ({record['program']}), {record['status']}: {record['note']}" for record in timings
        ]
        checks = [
            record["status"]
            for record in self.records.values()
            if record["part"] in CHECKS and record["program"] == "current"
        ]
        totals = (
            f"Checks: {checks.count('ok')} passed, {checks.count('failed')} failed, "
            f"{checks.count('unmeasured')} unmeasured. "
            f"Targets: {', '.join(f'{self.verdicts.count(verdict)} {verdict}' for verdict in ('met', 'missed', 'unmeasured'))}."
        )
        lines = [f"## {card}, with PyTorch {self.torch().get('version', 'absent')}", ""]
        # The tables are last, as the end of a long output is what is seen.
        lines += ["### Profiles of the misses", "", *self.misses] if self.misses else []
        lines += ["### Timings that did not end", "", *causes, ""] if causes else []
        return "\n".join([*lines, *tables, totals, ""])


def text(records: list[Json]) -> str:
    """Timings are compared only within one kind of card."""
    reports: dict[str, Report] = {}
    for record in records:
        reports.setdefault(record["card"], Report()).add(record)
    return "\n".join(report.text(card) for card, report in reports.items()) or "There are no results yet.\n"
