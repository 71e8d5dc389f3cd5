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
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
STAMPS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "outrider" / "clang-tidy"
# The flags are GCC's, and GCC has already given its warnings.
TIDY = ["clang-tidy-14", "--quiet", "--extra-arg=-w", "--extra-arg=-Wno-error"]
# These change only the code that a compiler writes, or its warnings. Without them, more sources can share a batch.
IDLE_FLAG = re.compile(r"-(O.|W.+|fPI[CE]|fvisibility=.+|ffp-contract=.+|D\w+_EXPORTS)")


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


@functools.cache
def names_defined_in(source: Path) -> frozenset[str]:
    """A guess from the lines that are not indented. A wrong one only costs time."""
    pattern = r"^(?!namespace|using|template|TEST_CASE)\w[^=({\n]*?([\w:]+) ?(?:[=({;]|final|: )"
    text = source.read_text().replace("#define CATCH_CONFIG_MAIN", "int main();")
    return frozenset(re.findall(pattern, text, re.MULTILINE))


def batches_of(commands: dict[Path, str]) -> list[list[Path]]:
    """Sources that can be read as one, since they have the same flags and no name in common.

    Most of clang-tidy's time goes to the system's headers, which a batch reads once.
    """
    by_flags: dict[str, list[list[Path]]] = {}
    for source, command in commands.items():
        batches = by_flags.setdefault(command, [])
        for batch in batches:
            if all(names_defined_in(source).isdisjoint(names_defined_in(other)) for other in batch):
                batch.append(source)
                break
        else:
            batches.append([source])
    return sorted((batch for batches in by_flags.values() for batch in batches), key=len, reverse=True)


def passing(flags: str, batch: list[Path]) -> list[Path]:
    """A finding fails the sources that read its file. A batch that does not compile is split: names may clash in it."""
    others = [f"--extra-arg=-include{source}" for source in batch[:-1]]
    result = subprocess.run([*TIDY, *others, str(batch[-1]), "--", *shlex.split(flags)], capture_output=True, text=True)
    if result.returncode == 0:
        return batch
    faulty = {Path(name).resolve() for name in re.findall(r"^(.+?):\d+:\d+: error", result.stdout, re.MULTILINE)}
    compiled = result.returncode == 1 and "[clang-diagnostic-" not in result.stdout
    if compiled or len(batch) == 1:
        print(result.stdout + result.stderr, flush=True)
        traced = compiled and faulty and faulty <= {path for source in batch for path in with_headers(source)}
        return [source for source in batch if faulty.isdisjoint(with_headers(source))] if traced else []
    blamed = [source for source in batch if source in faulty]
    rest = [source for source in batch if source not in blamed]
    if blamed:
        print("Reading alone, after errors in a batch:", *(source.relative_to(ROOT) for source in blamed), flush=True)
    parts = [[source] for source in blamed] + [rest] if blamed else [batch[::2], batch[1::2]]
    return [source for part in parts if part for source in passing(flags, part)]


def flags_by_source(build: Path) -> dict[Path, str]:
    """Of the project's own sources. A unity build's files stand for those that they include."""
    flags: dict[Path, str] = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        path = Path(entry["file"]).resolve()
        names = re.findall(r'#include "(.+)"', path.read_text()) if path.suffix == ".cxx" else [str(path)]
        for source in (Path(name).resolve() for name in names):
            if source.suffix == ".cpp" and not source.is_relative_to(build.resolve()):
                words = shlex.split(entry["command"].partition(" -o ")[0])[1:]
                flags[source] = shlex.join(word for word in words if not IDLE_FLAG.fullmatch(word))
    return flags


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the folder that holds compile_commands.json")
    parser.add_argument("paths", type=Path, nargs="*", default=[ROOT], help="check only the sources under these")
    args = parser.parse_args()
    version = subprocess.run([TIDY[0], "--version"], capture_output=True, check=True).stdout
    commands = {
        source: flags
        for source, flags in flags_by_source(args.build).items()
        if any(source.is_relative_to(path.resolve()) for path in args.paths)
    }
    if not commands:
        sys.exit("the build lists no such source")
    stamps = {source: stamp_of(source, command, version) for source, command in commands.items()}
    changed = {source: command for source, command in commands.items() if not stamps[source].exists()}
    print(f"{len(changed)} of {len(commands)} sources have changed", flush=True)
    STAMPS.mkdir(parents=True, exist_ok=True)

    def check(batch: list[Path]) -> None:
        for source in passing(commands[batch[0]], batch):
            stamps[source].touch()

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(check, batches_of(changed)))
    return 0 if all(stamp.exists() for stamp in stamps.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
