"""Run the GPU tests, then time gpupca beside every installed peer. Writes results.md and results.json."""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from bench.gpu.workloads import WORKLOADS

ROOT = Path(__file__).parents[2]
SECONDS = 460  # for everything
TEST_SECONDS = 100
TOLERANCE = 1e-4  # on a standard deviation, for float32 and 8-bit data
UNITS = {"copy": (1e9, "GB/s"), "upload": (1e9, "GB/s"), "tf32": (1e12, "TFLOP/s")}


def pytest(arguments, seconds, output, **environment):
    """Run pytest in a process of its own, so that a crash or a hang ends only that. Returns how it went."""
    environment = os.environ | {"SCIPY_ARRAY_API": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | environment
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *arguments]
    with output.open("a") as file:
        try:
            done = subprocess.run(command, cwd=ROOT, env=environment, stdout=file, stderr=file, timeout=seconds)
        except subprocess.TimeoutExpired:
            return f"stopped after {seconds:.0f} s"
    return "passed" if done.returncode == 0 else "failed"


def measure(folder, tiny):
    deadline = time.monotonic() + SECONDS
    log, output = folder / "timings.jsonl", folder / "output.txt"
    for path in log, output:
        path.write_text("")
    # The other test folders, and their conftest.py, need packages that may be absent.
    chosen = "test_cuda_devices" if tiny else "[gpu or -gpu"
    tests = pytest(["tests/cuda", "--confcutdir=tests/cuda", "-k", chosen], TEST_SECONDS, output)
    selections = [""] if tiny else ["test_limits", *(f"[{name}-" for name in WORKLOADS)]
    for done, selection in enumerate(selections):
        left = deadline - time.monotonic()
        print(f"{left:.0f} s left: {selection.strip('[-') or 'everything'}", file=sys.stderr)
        pytest(
            ["bench/gpu/timings.py", "--confcutdir=bench/gpu", "-k", selection],
            max(min(left, 1.3 * left / (len(selections) - done)), 1),
            output,
            GPUPCA_BENCH_MODE="tiny" if tiny else "full",
            GPUPCA_BENCH_LOG=str(log),
        )
    records = [json.loads(line) for line in log.read_text().splitlines()]
    log.unlink()
    return summarise(tests, records, tiny)


def summarise(tests, records, tiny):
    limits = {record["limit"]: record["rate"] for record in records if "limit" in record}
    card = next((record["card"] for record in records if "card" in record), "unknown card")
    rows = {(name, "gpupca"): {"workload": name, "contender": "gpupca"} for name in WORKLOADS}
    rows = {key: row | {"status": "failed: did not start"} for key, row in rows.items()}
    rows |= {(row["workload"], row["contender"]): row for row in records if "workload" in row}
    for (name, _), row in rows.items():
        if row["status"] == "ok":
            ours, rate = rows[name, "gpupca"].get("warm"), limits.get(WORKLOADS[name].limit)
            row["ratio"] = ours and row["warm"] / ours
            row["share"] = rate and row.pop("work") / row["warm"] / rate
            row["within_tolerance"] = row["error"] <= TOLERANCE
    if tiny:  # These are NumPy's times on the stand-in, and mean nothing.
        limits = dict.fromkeys(limits)
        rows = {key: row | dict.fromkeys(["cold", "warm", "ratio", "share"]) for key, row in rows.items()}
    return {"card": card, "tests": tests, "limits": limits, "rows": list(rows.values())}


def cell(value, form):
    return "-" if value is None else form.format(value)


def table(results):
    lines = [results["card"], "", f"GPU tests: {results['tests']}", ""]
    for name, rate in results["limits"].items():
        scale, unit = UNITS[name]
        lines.append(f"- {name} limit: {cell(rate and rate / scale, '{:,.0f}')} {unit}")
    for name, workload in WORKLOADS.items():
        rows = [row for row in results["rows"] if row["workload"] == name]
        shape = " x ".join(f"{length:,}" for length in rows[0].get("shape", workload.shape))
        lines += [
            "",
            f"## {name}: {shape} {workload.dtype}, k={rows[0].get('k', workload.k)}. Target: {workload.target}",
            "",
            f"| Contender | Cold | Warm | Over gpupca | Share of {workload.limit} | Error | Status |",
            "|---|---|---|---|---|---|---|",
        ]
        forms = {"cold": "{:.3g} s", "warm": "{:.3g} s", "ratio": "{:.2f}x", "share": "{:.0%}", "error": "{:.0e}"}
        for row in rows:
            status = row["status"] if row.get("within_tolerance", True) else "outside tolerance"
            cells = [row["contender"], *(cell(row.get(key), form) for key, form in forms.items()), status]
            lines.append(f"| {' | '.join(text.replace('|', '/') for text in cells)} |")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(".benchmarks/gpu"), help="folder for the results")
    parser.add_argument("--tiny", action="store_true", help="check the benchmark on the stand-in, with no times")
    options = parser.parse_args()
    if not options.tiny:
        from gpupca.backends import cuda

        if not cuda.count():
            sys.exit("\n".join(cuda.describe()))
    options.out.mkdir(parents=True, exist_ok=True)
    results = measure(options.out.resolve(), options.tiny)
    (options.out / "results.json").write_text(json.dumps(results, indent=1))
    (options.out / "results.md").write_text(table(results) + "\n")
    print(table(results))
    ours = [row for row in results["rows"] if row["contender"] == "gpupca"]
    sound = all(row.get("within_tolerance") or row["status"].startswith("skipped") for row in ours)
    if results["tests"] != "passed" or not sound:
        sys.exit(f"gpupca failed a test or a workload. See {options.out / 'output.txt'}.")


if __name__ == "__main__":
    main()
