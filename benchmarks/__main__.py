"""`python -m benchmarks`: ingestd, a bare socket and the alternatives, in one run and on the same frames."""

import argparse
import json
import os
import statistics
import sys
import time
import traceback
from pathlib import Path


def _rounded(value):
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    return float(f"{value:.4g}") if isinstance(value, float) else value


def _brief(value):
    """Medians in the place of lists of runs."""
    if isinstance(value, dict):
        return " ".join(f"{key}={_brief(item)}" for key, item in value.items() if key != "spans_ms")
    if isinstance(value, list) and isinstance(value[0], dict):
        return _brief({key: statistics.median(run[key] for run in value) for key in value[0]})
    return str(_rounded(value))


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", help="left out, all that suit the device; see --list")
    parser.add_argument("--list", action="store_true", help="name the cases")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--seconds", type=float, default=2, help="the length of one run")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--copying-producer", action="store_true", help="send with a copy, as libzmq does")
    parser.add_argument("--output", type=Path, default=Path("build/benchmark"), help="for JSON and charts")
    options = parser.parse_args()
    os.environ["INGESTD_TEST_DEVICE"] = options.device

    from ingestd.device.loader import prepare_opencl_environment

    prepare_opencl_environment()
    from benchmarks import cases, charts
    from benchmarks.bench import Bench

    if options.list:
        print("\n".join(f"{name:22} {case.__doc__}" for name, case in cases.CASES.items()))
        return 0
    if unknown := [name for name in options.cases if name not in cases.CASES]:
        parser.error(f"unknown case {unknown[0]}; see --list")
    bench = Bench(options.device, options.seconds, options.runs, options.copying_producer)
    report = {"version": 1, **bench.describe(), "cases": {}}
    print(_brief(bench.describe()))
    options.output.mkdir(parents=True, exist_ok=True)
    failed = False
    for name in options.cases or cases.usual_cases():
        began, figures = time.monotonic(), {}
        try:
            for label, value in cases.CASES[name](bench):
                figures[label] = _rounded(value)
                print(f"{name} | {label}: {_brief(value)}", flush=True)
        except Exception:
            failed = True
            traceback.print_exc(limit=-4)
        print(f"{name} took {time.monotonic() - began:.0f} s", flush=True)
        report["cases"][name] = figures
        (options.output / "results.json").write_text(json.dumps(report, indent=1) + "\n")
    charts.draw(report, options.output)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
