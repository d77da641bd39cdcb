"""Disk images and saved boots, built once and shared by parallel test runs."""

import fcntl
import hashlib
import os
import shutil
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
CACHE = Path(os.environ.get("GUEST_CACHE", Path.home() / ".cache/tuned-epyc"))
RELEASES = ("bullseye", "bookworm", "trixie", "trixie-backports")


def digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def cached(parent, name, key, build):
    """The folder that build(folder) fills. A new key replaces what an older key built."""
    parent.mkdir(parents=True, exist_ok=True)
    folder = parent / f"{name}@{key}"
    with open(parent / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "done").exists():
            for outdated in parent.glob(f"{name}@*"):
                shutil.rmtree(outdated)
            folder.mkdir()
            build(folder)
            (folder / "done").touch()
    return folder


def _mirror():
    if "DEBIAN_MIRROR" in os.environ:
        return [os.environ["DEBIAN_MIRROR"]]
    query = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian"]
    return subprocess.check_output(query, text=True).split()[:1]


def image(release):
    script, agent = HERE / "build-image", HERE / "agent.py"

    def build(folder):
        print(f"Building a Debian {release} image, once (a minute or two)", flush=True)
        sudo = ["sudo"] if os.geteuid() else []
        subprocess.run([*sudo, script, release, folder, agent, *_mirror()], check=True)

    return cached(CACHE, release, digest(script.read_bytes(), agent.read_bytes()), build)
