#!/usr/bin/env python3
"""Run clang-tidy on the host sources that have changed since they last passed.

A pass is remembered in the user's cache under a hash of the source, the project's headers that it includes, its
compiler flags, and clang-tidy's version and settings. So it needs no branch to compare with, and outlives a clone.
"""

import argparse
import functools
import hashlib
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
STAMPS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "outrider" / "clang-tidy"
# The flags are GCC's, and GCC has already given its warnings.
TIDY = ["clang-tidy-14", "--quiet", "--extra-arg=-w", "--extra-arg=-Wno-error"]


@functools.cache
def included_by(path: Path) -> list[Path]:
    names = re.findall(r'^\s*#\s*include\s+"([^"]+)"', path.read_text(), re.MULTILINE)
    return [folder / name for name in names for folder in (ROOT, path.parent) if (folder / name).is_file()]


def with_headers(source: Path) -> list[Path]:
    paths = [source]
    for path in paths:
        paths += [header for header in included_by(path) if header not in paths]
    return paths


def stamp_of(source: Path, command: str, version: bytes) -> Path:
    digest = hashlib.sha256(version + command.replace(str(ROOT), "").encode())
    for path in [ROOT / ".clang-tidy", Path(__file__), *with_headers(source)]:
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return STAMPS / digest.hexdigest()


def passes(build: Path, source: Path, stamp: Path) -> bool:
    result = subprocess.run([*TIDY, "-p", str(build), str(source)], capture_output=True, text=True)
    if result.returncode != 0:
        print(result.stdout + result.stderr, flush=True)
        return False
    stamp.touch()
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the folder that holds compile_commands.json")
    parser.add_argument("paths", type=Path, nargs="*", default=[ROOT], help="check only the sources under these")
    args = parser.parse_args()
    version = subprocess.run([TIDY[0], "--version"], capture_output=True, check=True).stdout
    stamps = {
        source: stamp_of(source, entry["command"], version)
        for entry in json.loads((args.build / "compile_commands.json").read_text())
        if (source := Path(entry["file"]).resolve()).suffix == ".cpp"
        and any(source.is_relative_to(path.resolve()) for path in args.paths)
    }
    if not stamps:
        sys.exit("the build lists no such source")
    changed = [source for source, stamp in stamps.items() if not stamp.exists()]
    print(f"{len(changed)} of {len(stamps)} sources have changed", flush=True)
    STAMPS.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(lambda source: passes(args.build, source, stamps[source]), changed))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
