"""What these scripts share: Doodle's folder, and running the lorakiln on the path."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

DOODLE = Path(__file__).resolve().parents[2] / "examples/doodle"


def lorakiln(*words: object) -> list[dict[str, Any]]:
    done = subprocess.run(["lorakiln", *map(str, words), "--device", "cpu", "--json"], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return [json.loads(line) for line in done.stdout.splitlines()]
