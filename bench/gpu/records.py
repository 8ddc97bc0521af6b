"""What the benchmark's processes are told, and the log in which they answer. It outlives a crash."""

import json
import os
from pathlib import Path


def tiny():
    return os.environ["GPUPCA_BENCH_MODE"] == "tiny"


def log(**record):
    with Path(os.environ["GPUPCA_BENCH_LOG"]).open("a") as file:
        print(json.dumps(record), file=file)
