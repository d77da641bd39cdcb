#!/usr/bin/python3
"""Runs inside the guest: one JSON request a line on a virtio port, one JSON answer."""

import base64
import json
import os
import subprocess
import tempfile
import time

PORT = "/dev/virtio-ports/agent"


def answer(request):
    if "path" in request:
        os.makedirs(os.path.dirname(request["path"]), exist_ok=True)
        with open(request["path"], "wb") as file:
            file.write(base64.b64decode(request["data"]))
        return {}
    # A file, not a pipe, so that a command may leave a process running.
    with tempfile.TemporaryFile() as output:
        started = time.monotonic()
        status = subprocess.call(
            ["bash", "-e", "-o", "pipefail", "-c", request["command"]],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
        seconds = time.monotonic() - started
        output.seek(0)
        text = output.read().decode(errors="replace")
    return {"status": status, "output": text, "seconds": seconds}


def main():
    while not os.path.exists(PORT):
        time.sleep(0.1)
    port = os.open(PORT, os.O_RDWR)
    with open(port, "rb") as requests, open(os.dup(port), "wb") as answers:
        while True:
            line = requests.readline()
            if line:
                answers.write(json.dumps(answer(json.loads(line))).encode() + b"\n")
                answers.flush()
            else:  # The host's end is closed while a saved guest is being restored.
                time.sleep(0.05)


main()
