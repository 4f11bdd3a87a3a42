#!/usr/bin/env python3
"""Run a command on software Vulkan (lavapipe), disguised as small discrete cards.

Each `--and` begins another card, with a limit and options of its own. A card
has a device-local heap of LIMIT_MIB, shared by all of the command's
processes, and a large host-visible heap. It refuses what does not fit. In
VK_EXT_memory_budget, as on a real card, usage is the asking process's own and
the budget is the limit less what the other processes hold.

Output, exit status and signals pass through. (Signal this process, not its whole
group, or the command may get the signal twice.) Stderr ends with a line for each card:

    smallcard: peak N MiB of LIMIT_MIB MiB, K allocations refused

Needs Linux, a C compiler, lavapipe and the Vulkan headers (on Debian: gcc,
mesa-vulkan-drivers, libvulkan-dev). VK_DRIVER_FILES may name another build of
lavapipe. Only Vulkan is affected, not CUDA or OpenGL.
"""

from __future__ import annotations

import argparse
import ctypes
import hashlib
import itertools
import json
import math
import os
import resource
import signal
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NoReturn

MIB = 1 << 20
LAYER = "VK_LAYER_LORAKILN_smallcard"
SOURCE = Path(__file__).resolve().with_name("smallcard.c")
# `nodelete` keeps the layer, and its place in the ledger, from one VkInstance to the next.
COMPILE = ["cc", "-O2", "-Wall", "-shared", "-fPIC", "-pthread", "-Wl,-z,nodelete"]
LEDGER_HEAD = struct.Struct("QQ")  # peak bytes, refusals: the start of `Ledger` in smallcard.c
FORWARDED = {
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
}
MAX_CARDS = 8  # as in smallcard.c
SI_KERNEL = 0x80
PR_SET_PDEATHSIG = 1


def parse(argv: list[str]) -> tuple[list[argparse.Namespace], list[str]]:
    """Each card's options, and the command."""
    parser = argparse.ArgumentParser(
        usage="%(prog)s LIMIT_MIB [--shrink-to MIB] [--lose-device]\n"
        "                 [--after SECONDS | --after-file PATH] [--hide-budget]\n"
        "                 [--refuse-nth N] [--skip-kernels] [--and LIMIT_MIB ...]... -- COMMAND...",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    option, trigger = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    option("limit", type=int, metavar="LIMIT_MIB", help="the card's memory")
    option(
        "--shrink-to",
        type=int,
        metavar="MIB",
        help="at the trigger, lower the limit and the budget; what is held stays held",
    )
    option("--lose-device", action="store_true", help="at the trigger, lose every device; those created later work")
    trigger("--after", type=float, metavar="SECONDS", help="trigger this long after the start")
    trigger(
        "--after-file",
        type=os.path.abspath,
        metavar="PATH",
        help="trigger once PATH exists; removing it gives the memory back",
    )
    option("--hide-budget", action="store_true", help="claim 24 GiB, all free, but still refuse beyond the limit")
    option(
        "--refuse-nth",
        type=int,
        default=0,
        metavar="N",
        help="refuse the Nth request for device memory, counted from 1 over all processes",
    )
    option(
        "--skip-kernels",
        action="store_true",
        help="allocate and copy but compute nothing, to measure jobs too large to run",
    )
    split = argv.index("--") if "--" in argv else len(argv)
    ends = [place for place in range(split) if argv[place] == "--and"] + [split]
    cards = [parser.parse_args(argv[start + 1 : end]) for start, end in itertools.pairwise([-1, *ends])]
    command = argv[split + 1 :]
    if not command:
        parser.error("name a command after `--`")
    if len(cards) > MAX_CARDS:
        parser.error(f"there can be at most {MAX_CARDS} cards")
    for card in cards:
        check(card, parser)
    return cards, command


def check(args: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    has_event = args.shrink_to is not None or args.lose_device
    has_trigger = args.after is not None or args.after_file is not None
    if args.limit < 1:
        parser.error("LIMIT_MIB must be at least 1")
    if args.shrink_to is not None and not 0 <= args.shrink_to <= args.limit:
        parser.error("--shrink-to must be between 0 and LIMIT_MIB")
    if args.after is not None and not 0 <= args.after < math.inf:
        parser.error("--after must be 0 or more seconds")
    if has_event != has_trigger:
        parser.error("--shrink-to or --lose-device goes together with --after or --after-file")


def fail(message: str, status: int = 125) -> NoReturn:
    print(f"smallcard: {message}", file=sys.stderr)
    sys.exit(status)


def find_lavapipe() -> str:
    """The paths of lavapipe's manifests, so that the loader sees no other driver."""
    chosen = os.environ.get("VK_DRIVER_FILES") or os.environ.get("VK_ICD_FILENAMES") or ""
    if manifests := [path for path in chosen.split(":") if "lvp_icd" in path]:
        return ":".join(manifests)
    roots = (os.environ.get("XDG_DATA_DIRS") or "").split(":") + ["/usr/local/share", "/usr/share"]
    for root in filter(None, roots):
        if manifests := sorted(map(str, Path(root).glob("vulkan/icd.d/lvp_icd*.json"))):
            return ":".join(manifests)
    fail("lavapipe is not installed (on Debian: mesa-vulkan-drivers)")


def copy_driver(folder: Path, count: int) -> str:
    """Manifests under which the loader finds lavapipe `count` times."""
    if count == 1:
        return find_lavapipe()
    copies = []
    for original in map(Path, find_lavapipe().split(":")):
        manifest = json.loads(original.read_text())
        library = manifest["ICD"]["library_path"]
        if "/" in library:
            manifest["ICD"]["library_path"] = str(original.parent / library)
        (folder / "drivers").mkdir(exist_ok=True)
        for number in range(count):
            copies.append(folder / "drivers" / f"{number}-{original.name}")
            copies[-1].write_text(json.dumps(manifest))
    return ":".join(map(str, copies))


def build_layer() -> Path:
    """Compiles the layer, once for each version of its source, and returns the library."""
    version = hashlib.sha256(SOURCE.read_bytes() + repr(COMPILE).encode()).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
    library = cache / "smallcard" / f"{version}.so"
    if not library.exists():
        draft = library.with_suffix(f".{os.getpid()}")
        try:
            library.parent.mkdir(parents=True, exist_ok=True)
            subprocess.run([*COMPILE, SOURCE, "-o", draft], stdout=sys.stderr, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            fail(f"cannot build the layer (on Debian it needs gcc and libvulkan-dev): {error}")
        draft.replace(library)
    return library


def install_layer(folder: Path, cards: int) -> dict[str, str]:
    """Writes the layer's manifest into `folder` and returns the variables that enable it."""
    layer = {
        "name": LAYER,
        "type": "GLOBAL",
        "library_path": str(build_layer()),
        "api_version": "1.4.0",
        "implementation_version": "1",
        "description": "Makes lavapipe look like a small discrete card",
    }
    manifest = {"file_format_version": "1.1.0", "layer": layer}
    (folder / "smallcard.json").write_text(json.dumps(manifest))
    # The loader ignores VK_ADD_LAYER_PATH when VK_LAYER_PATH is set.
    search = "VK_LAYER_PATH" if "VK_LAYER_PATH" in os.environ else "VK_ADD_LAYER_PATH"
    drivers = copy_driver(folder, cards)
    return {
        search: appended(search, str(folder)),
        "VK_INSTANCE_LAYERS": appended("VK_INSTANCE_LAYERS", LAYER),
        "VK_DRIVER_FILES": drivers,
        "VK_ICD_FILENAMES": drivers,
    }


def appended(variable: str, item: str) -> str:
    return ":".join(filter(None, [os.environ.get(variable), item]))


def card_settings(number: int, args: argparse.Namespace, ledger: Path) -> dict[str, str]:
    settings = {
        "LEDGER": ledger,
        "LIMIT": args.limit * MIB,
        "SHRUNK_LIMIT": (args.limit if args.shrink_to is None else args.shrink_to) * MIB,
        "TRIGGER_NS": 0 if args.after is None else time.monotonic_ns() + int(args.after * 1e9),
        "TRIGGER_FILE": args.after_file or "",
        "LOSE_DEVICE": int(args.lose_device),
        "HIDE_BUDGET": int(args.hide_budget),
        "REFUSE_NTH": args.refuse_nth,
        "SKIP_KERNELS": int(args.skip_kernels),
    }
    return {f"SMALLCARD_{number}_{name}": str(value) for name, value in settings.items()}


def run(command: list[str], environment: dict[str, str]) -> int:
    """Runs the command, passing on signals. A negative result is the signal that ended it."""
    watched = FORWARDED | {signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    inherited_mask = signal.pthread_sigmask(signal.SIG_BLOCK, watched)

    def prepare() -> None:
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)  # passes on even `kill -9`
        signal.pthread_sigmask(signal.SIG_SETMASK, inherited_mask)

    try:
        child = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=prepare)
    except OSError as error:
        fail(f"cannot run `{command[0]}`: {error.strerror}", 127)
    while child.poll() is None:
        received = signal.sigwaitinfo(watched)
        # The terminal sends Ctrl-C to the command too, and twice may mean something else.
        typed = received.si_code == SI_KERNEL and received.si_signo != signal.SIGHUP
        if received.si_signo in FORWARDED and not typed:
            child.send_signal(received.si_signo)
    return child.returncode


def exit_like(status: int) -> NoReturn:
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
        os.kill(os.getpid(), -status)
    sys.exit(status if status >= 0 else 128 - status)


def main() -> None:
    cards, command = parse(sys.argv[1:])
    with tempfile.TemporaryDirectory(prefix="smallcard-") as folder:
        environment = {**os.environ, **install_layer(Path(folder), len(cards))}
        ledgers = [Path(folder, f"ledger{number}") for number in range(len(cards))]
        for number, card in enumerate(cards):
            ledgers[number].write_bytes(LEDGER_HEAD.pack(0, 0))
            environment |= card_settings(number, card, ledgers[number])
        status = run(command, environment)
        for card, ledger in zip(cards, ledgers, strict=True):
            peak, refused = LEDGER_HEAD.unpack_from(ledger.read_bytes())
            summary = f"peak {peak / MIB:.2f} MiB of {card.limit} MiB, {refused} allocations refused"
            print(f"smallcard: {summary}", file=sys.stderr, flush=True)
    exit_like(status)


if __name__ == "__main__":
    main()
