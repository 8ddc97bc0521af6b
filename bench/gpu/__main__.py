"""Time gpupca beside every installed peer, then run the GPU tests. Writes results.md and results.json."""

import argparse
import json
import os
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from bench.gpu.workloads import WORKLOADS

ROOT = Path(__file__).parents[2]
SECONDS = 460  # for everything
TEST_SECONDS = 120  # at least: the tests also get what the timings leave
LAST_TEST_SECONDS = 20
SUITE = ["tests/cuda", "tests/engine", "tests/batched", "tests/estimators", "tests/matlab"]
TOLERANCE = 1e-4  # the promise's, for float32 and 8-bit data
UNITS = {"copy": (1e9, "GB/s"), "upload": (1e9, "GB/s"), "tf32": (1e12, "TFLOP/s")}


def pytest(arguments, seconds, output, environment):
    """Run pytest in a process of its own, so that a crash or a hang ends only that. Returns how it went."""
    command = [sys.executable, "-m", "pytest", "-q", "-rfEs", "--tb=short", "-p", "no:cacheprovider", *arguments]
    with output.open("a") as file:
        try:
            done = subprocess.run(command, cwd=ROOT, env=environment, stdout=file, stderr=file, timeout=seconds)
        except subprocess.TimeoutExpired:
            return f"stopped after {seconds:.0f} s"
    return "passed" if done.returncode == 0 else "failed"


def measure(folder, tiny):
    """Tiny mode has no time limit, so that a busy machine cannot fail it."""
    deadline = time.time() + SECONDS
    log, output = folder / "records.jsonl", folder / "output.txt"
    for path in log, output:
        path.write_text("")
    environment = os.environ | {
        "GPUPCA_BENCH_MODE": "tiny" if tiny else "full",
        "GPUPCA_BENCH_LOG": str(log),
        "GPUPCA_BENCH_DEADLINE": "inf" if tiny else str(deadline - LAST_TEST_SECONDS),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }

    def run(arguments, seconds, **settings):
        return pytest(arguments, None if tiny else max(seconds, 1), output, environment | settings)

    timings = ["bench/gpu/timings.py", "--confcutdir=bench/gpu", "-p", "pytest_benchmark.plugin"]
    selections = [""] if tiny else ["test_limits", *(f"[{name}-" for name in WORKLOADS)]
    for done, selection in enumerate(selections):
        print(f"Timing {selection.strip('[-') or 'everything'}", file=sys.stderr)
        left = deadline - TEST_SECONDS - time.time()
        run([*timings, "-k", selection], min(left, 1.3 * left / (len(selections) - done)), SCIPY_ARRAY_API="1")
    print("Testing", file=sys.stderr)
    status = run([*SUITE, "-p", "bench.gpu.suite", "--continue-on-collection-errors"], deadline - time.time())
    records = [json.loads(line) for line in log.read_text().splitlines()]
    log.unlink()
    return summarise(status, records, tiny)


def tally(status, records):
    outcomes = {record["case"]: record["outcome"] for record in records if "case" in record}
    counts = Counter(outcomes.values())
    return {
        "status": "none ran" if status == "passed" and not counts["passed"] else status,
        "cases": {
            **{outcome: counts[outcome] for outcome in ("passed", "failed", "skipped")},
            "not reached": sum(record.get("cases", 0) for record in records) - len(outcomes),
        },
        "left_out": [record["left_out"] for record in records if "left_out" in record],
    }


def summarise(status, records, tiny):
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
            row["within_tolerance"] = row["error"] <= TOLERANCE and row["axis_error"] <= TOLERANCE
    if tiny:  # These are NumPy's times on the stand-in, and mean nothing.
        limits = dict.fromkeys(limits)
        rows = {key: row | dict.fromkeys(["cold", "warm", "ratio", "share"]) for key, row in rows.items()}
    return {"card": card, "tests": tally(status, records), "limits": limits, "rows": list(rows.values())}


def cell(value, form):
    return "-" if value is None else form.format(value)


def table(results):
    tests = results["tests"]
    counts = ", ".join(f"{count} {outcome}" for outcome, count in tests["cases"].items())
    lines = [results["card"], "", f"GPU tests: {tests['status']} ({counts})", ""]
    if tests["left_out"]:
        lines += [f"Left out, for want of a package: {', '.join(tests['left_out'])}", ""]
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
            f"| Contender | Cold | Warm | Over gpupca | Share of {workload.limit} | Error | Axis error | Status |",
            "|---|---|---|---|---|---|---|---|",
        ]
        forms = {"cold": "{:.3g} s", "warm": "{:.3g} s", "ratio": "{:.2f}x", "share": "{:.0%}"}
        forms |= {"error": "{:.0e}", "axis_error": "{:.0e}"}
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
    if results["tests"]["status"] != "passed" or not sound:
        sys.exit(f"gpupca failed a test or a workload. See {options.out / 'output.txt'}.")


if __name__ == "__main__":
    main()
