"""Gives the real program a GPU that computes on the CPU. The build target is stand_in_gpu.

    LiveServer("-m", model, "-ngl", 2, env=stand_in_gpu(integrated=1))

Settings, with their defaults:
  the card     total_mib=16384, taken_mib=0 (by others), capability=90, integrated=0, num_gpus=1, mig_slices=1
  the driver   cuda_version=13000, init_error=0 (until ready_file exists), nvml_error=0, hides_processes=0
  the module   ptx="", kernel_error=0, cuda12_kernel_error=0, asynchronous=1
  faults       crash_in and hang_in ("driver", "kernel" or "cuda12-kernel"), failing_allocation (counted from 1),
               fatal_token and hanging_token (a step that holds it fails, or lasts until release_file exists;
               with that file alone, every step does)
  records      event_file (what the driver was asked), use_file (through which NVML sees the module's memory, and
               leaked_mib more)
"""

import os
import subprocess
from pathlib import Path

from live_server import BINARY, PATIENCE_S

FOLDER = BINARY.parent / "tests" / "stand_in_gpu"


def stand_in_gpu(**settings: object) -> dict[str, str]:
    """The variables to add to the program's environment."""
    env = {"LD_LIBRARY_PATH": str(FOLDER), "OUTRIDER_MODULE_DIR": str(FOLDER)}
    return env | {f"STAND_IN_{name.upper()}": str(value) for name, value in settings.items()}


def run_with(env: dict[str, str], *arguments: object, binary: Path = BINARY) -> subprocess.CompletedProcess[str]:
    """Runs the program to its end, with `env` added to the environment."""
    command = [str(part) for part in (binary, *arguments)]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True, timeout=PATIENCE_S)
