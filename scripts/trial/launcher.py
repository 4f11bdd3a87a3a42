"""The bundle's `__main__.py`. It unpacks the bundle once, and runs the trial from there."""

import argparse
import hashlib
import os
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path


def unpack(bundle: zipfile.ZipFile, work: Path) -> Path:
    pieces = [member for member in bundle.infolist() if member.filename.endswith(".tar.xz")]
    root = work / hashlib.sha256(str([(member.filename, member.CRC) for member in pieces]).encode()).hexdigest()[:12]
    if not root.exists():
        work.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=work) as scratch:
            draft = Path(scratch, "bundle")
            draft.mkdir()
            for piece in pieces:
                with bundle.open(piece) as packed, tarfile.open(fileobj=packed, mode="r|xz") as files:
                    # Before 3.11.4 there are no filters.
                    files.extraction_filter = getattr(tarfile, "data_filter", None)
                    files.extractall(draft)
            draft.rename(root)
    return root


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("the trial needs Python 3.11 or later")
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--work", type=Path, default=Path.home() / ".cache/lorakiln-trial")
    work = parser.parse_known_args()[0].work.resolve()
    with zipfile.ZipFile(sys.argv[0]) as bundle:
        root = unpack(bundle, work)
    sys.path[:0] = [os.fspath(root / "scripts"), os.fspath(root / "scripts/speed")]
    from trial.main import main as run

    run()


if __name__ == "__main__":
    main()
