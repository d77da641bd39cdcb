"""Unpacks Debian's TuneD and hwloc into the build folder. Installing TuneD would retune this machine."""

import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

from tests.emulator.cache import cached

BUILD = Path(__file__).parents[2] / "build"
TUNED = ("tuned", "python3-pyudev", "python3-six", "python3-configobj")


def _unpacked(name, packages):
    def build(folder):
        # With lists of its own, apt needs no root and no earlier update.
        (folder / "lists/partial").mkdir(parents=True)
        apt = [
            "apt-get",
            "-qq",
            "-o",
            f"Dir::State::Lists={folder}/lists",
            "-o",
            f"Dir::Cache={folder}",
        ]
        subprocess.run([*apt, "update"], check=False, capture_output=True)
        subprocess.run([*apt, "download", *packages], check=True, cwd=folder)
        for package in folder.glob("*.deb"):
            subprocess.run(["dpkg", "--extract", package, folder / "root"], check=True)
        shutil.rmtree(folder / "lists")

    return cached(BUILD / "debian", name, "-".join(packages), build) / "root"


@cache
def tuned_root():
    return _unpacked("tuned", TUNED)


def tuned_site():
    return tuned_root() / "usr/lib/python3/dist-packages"


def stock_profiles():
    return next(tuned_root().glob("usr/lib/tuned/**/hpc-compute")).parent


def use_tuned():
    """A TuneD that is on PYTHONPATH already goes first."""
    sys.path.append(str(tuned_site()))


def hwloc(tool, *words, text=""):
    environment = dict(os.environ)
    if not shutil.which(tool):
        root = _unpacked("hwloc", ("hwloc-nox", "libhwloc15"))
        environment["LD_LIBRARY_PATH"] = str(next(root.glob("usr/lib/*/libhwloc.so*")).parent)
        tool = root / "usr/bin" / tool
    return subprocess.run(
        [tool, *words],
        input=text,
        capture_output=True,
        text=True,
        env=environment,
        check=False,
        timeout=20,
    )
