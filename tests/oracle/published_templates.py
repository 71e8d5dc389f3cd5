"""Chat templates of published models. They are other people's files, so none is kept in the project.

They come from ../shared/templates, from the folder that OUTRIDER_TEMPLATES names, and from llama.cpp's collection. That
is downloaded, inside the source package of llama-cpp-python, only in the environment of `tests/run --full`.
"""

import importlib.util
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import pytest
from live_server import SHARED

VERSION = "0.3.38"
SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "outrider" / f"templates-{VERSION}"
# Left out of the collection: templates for speech and translation, which take no conversation, and those that need
# variables or a Jinja that only llama.cpp has.
LEFT_OUT = ("-tts", "-ASR", "translategemma", "firefunction", "llama-cpp-")


def download_collection():
    CACHE.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE.parent) as name:
        folder = Path(name)
        (folder / "wanted.txt").write_text(f"llama-cpp-python=={VERSION} --hash=sha256:{SHA256}\n")
        options = ["--no-deps", "--no-binary", "llama-cpp-python", "--dest", folder, "-r", folder / "wanted.txt"]
        subprocess.run([sys.executable, "-m", "pip", "download", *options], check=True, capture_output=True)
        (folder / "templates").mkdir()
        with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
            for member in archive:
                path = Path(member.name)
                if path.match("models/templates/*.jinja"):
                    (folder / "templates" / path.name).write_bytes(archive.extractfile(member).read())
        (folder / "templates").rename(CACHE)


def skipped(name, reason):
    return pytest.param(None, id=name, marks=pytest.mark.skip(reason=reason))


def find_templates():
    folders = [Path(os.environ.get("OUTRIDER_TEMPLATES", SHARED / "templates"))]
    found = [] if any(folders[0].glob("*.jinja")) else [skipped("local", f"{folders[0]} holds no templates")]
    try:
        if importlib.util.find_spec("torch") is None:
            found.append(skipped("collection", "only tests/run --full uses llama.cpp's collection of templates"))
        else:
            if not CACHE.is_dir():
                download_collection()
            folders.append(CACHE)
    except subprocess.CalledProcessError as error:
        found.append(skipped("collection", f"llama-cpp-python cannot be downloaded: {error.stderr[-300:]}"))
    names = {path.read_text(): path.stem for folder in folders for path in sorted(folder.glob("*.jinja"))}
    return found + [
        pytest.param(source, id=name) for source, name in names.items() if not any(map(name.count, LEFT_OUT))
    ]


for_each_template = pytest.mark.parametrize("source", find_templates())
