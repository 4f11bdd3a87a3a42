"""Try a release archive, or a program, as a new user would: in an empty folder, with an empty cache.

python tests/systems/smoke.py dist/lorakiln-0.1.0-x86_64-unknown-linux-gnu.tar.gz
python tests/systems/smoke.py lorakiln.exe --runner wine --device vulkan --short
"""

import argparse
import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("program", type=Path)
parser.add_argument("--runner", default="", help="words to put before the program")
parser.add_argument("--device", default="cpu")
parser.add_argument("--short", action="store_true", help="leave out the demo and doctor")
args = parser.parse_args()
DOODLE = Path(__file__).resolve().parents[2] / "examples/doodle"


def unpacked(path, here):
    if path.suffix not in (".zip", ".gz"):
        return path
    assert Path(f"{path}.sha256").read_text().split()[0] == hashlib.sha256(path.read_bytes()).hexdigest()
    shutil.unpack_archive(path, here / "unpacked")
    [folder] = (here / "unpacked").iterdir()
    sums = dict(line.split("  ")[::-1] for line in (folder / "SHA256SUMS").read_text().splitlines())
    assert {"LICENSE", "THIRD-PARTY-LICENSES.txt", "completions/_lorakiln"} < set(sums)
    assert all(hashlib.sha256((folder / name).read_bytes()).hexdigest() == sums[name] for name in sums)
    return next(folder.glob("lorakiln*"))


def run(*words, after_step=None, act=None):
    """Its exit status and its events. Its output ends only once its worker has ended too."""
    command = [*args.runner.split(), program, *words, "--device", args.device, "--json"]
    group = getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)
    environment = os.environ | {"LORAKILN_CACHE": "кэш"}
    pipe = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8", "errors": "replace"}
    process = subprocess.Popen(command, cwd=here, env=environment, creationflags=group, **pipe)
    events, text = [], ""
    for line in process.stdout:
        text += line
        if line.startswith("{"):
            events.append(json.loads(line))
            if act and events[-1].get("step") == after_step:
                act(process)
    return process.wait(), events, text


def succeeds(*words, **more):
    status, events, text = run(*words, **more)
    assert status == 0, text
    return events


def steps(events):
    return [event["step"] for event in events if event.get("event") == "step"]


def weights(path):
    data = path.read_bytes()
    return data[8 + int.from_bytes(data[:8], "little") :]


def interrupt(process):
    process.send_signal(signal.CTRL_BREAK_EVENT if sys.platform == "win32" else signal.SIGINT)


with tempfile.TemporaryDirectory() as scratch:
    here = Path(scratch)
    program = unpacked(args.program.resolve(), here)
    if not args.short:
        assert steps(succeeds("demo"))[-1] == 300 and (here / "lorakiln-demo/before-after.png").exists()
        print("ok: the demo", flush=True)
        [report] = succeeds("doctor")
        assert report["checks"] and str(here) not in json.dumps(report)
        print("ok: doctor, on", report["system"], "and", report["processor"], flush=True)

    # Longer than the 260 characters of Windows' older calls.
    deep = "/".join(["фото 写真 é🙂" + "x" * 50] * 5)
    top = Path("\\\\?\\" + str(here)) if sys.platform == "win32" else here
    shutil.copytree(DOODLE / "model", top / "模型")
    (top / deep / "2_sks").mkdir(parents=True)
    for number in range(4):
        shutil.copy(DOODLE / f"subject/0{number}.png", top / deep / f"2_sks/顔 {number}.ü.PNG")
        (top / deep / f"2_sks/顔 {number}.ü.txt").write_text(f"a sks, café {number}\r\n", "utf-16")
    rows = succeeds("data", deep, "--resolution", "64")
    assert [(row["file"], row["caption"]) for row in rows if "file" in row][3] == ("2_sks/顔 3.ü.PNG", "a sks, café 3")
    print("ok: a long path and names in several scripts", flush=True)

    def train(name, **more):
        flags = "--model 模型 --steps 16 --rank 2 --lr 1e-3 --batch 2 --save-every 4 --keep-saves 1"
        return run("train", *flags.split(), "--data", deep, "--out", f"{deep}/{name}.safetensors", **more)

    def second_run(_):
        status, _, text = train("целый")
        assert status == 2 and "another run" in text, text

    status, _, text = train("целый", after_step=1, act=second_run)
    assert status == 0, text
    for name, act, after_step in [("прерван", interrupt, 2), ("убит", subprocess.Popen.kill, 5)]:
        status, first, text = train(name, after_step=after_step, act=act)
        assert status == 130 or act != interrupt, text
        status, second, text = train(name)
        assert status == 0 and after_step - 1 <= steps(second)[0] <= steps(first)[-1] + 2, text
        assert weights(top / deep / f"{name}.safetensors") == weights(top / deep / "целый.safetensors")
        print(f"ok: {act.__name__} after step {steps(first)[-1]}, and the same LoRA on resuming", flush=True)
    shutil.rmtree(top / deep.split("/")[0])
