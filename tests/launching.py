"""Runs training in processes of its own."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import drafthead.recipes

CONFIGS = Path(drafthead.recipes.__file__).parent / "accelerate"
MISHAPS = Path(__file__).parent / "training/mishaps.py"


def python(*words):
    variables = {"OMP_NUM_THREADS": "1", "ACCELERATE_USE_CPU": "true"}
    return subprocess.run(
        [sys.executable, *words],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=240,
    )


def launch(config, *words):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = str(unused.getsockname()[1])
    options = [
        "--config_file",
        CONFIGS / config,
        "--num_processes",
        "2",
        "--main_process_port",
        port,
    ]
    return python("-m", "accelerate.commands.launch", *options, *words)
