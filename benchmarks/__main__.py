"""`python -m benchmarks`: ingestd, its yardsticks and the alternatives, in one run and on the same frames."""

import argparse
import functools
import importlib.util
import json
import os
import statistics
import sys
import time
from collections import Counter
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
        return _brief({key: statistics.median(run.get(key, 0) for run in value) for key in value[0]})
    return str(_rounded(value))


def _parser():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", help="left out, all that suit the device; see --list")
    parser.add_argument("--list", action="store_true", help="name the cases")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--seconds", type=float, default=2, help="about the length of one run")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument(
        "--baseline",
        type=lambda folder: Path(folder).resolve(),
        help="a checkout of another version, to take turns with in the cases of rate and latency",
    )
    parser.add_argument("--output", type=Path, default=Path("build/benchmark"), help="for JSON and charts")
    return parser


def _print_verdicts(name, targets, figures):
    """Returns the verdicts."""
    verdicts = [target.verdict(figures) for target in targets]
    for verdict, text in verdicts:
        print(f"{verdict:10} {name} | {text}")
    return [verdict for verdict, _ in verdicts]


def main():
    began = time.monotonic()
    parser = _parser()
    options = parser.parse_args()
    if options.baseline and not (options.baseline / "ingestd" / "__main__.py").exists():
        parser.error(f"{options.baseline} is not a checkout of ingestd")
    os.environ["INGESTD_TEST_DEVICE"] = options.device
    # What has been measured must not be lost if the run is killed.
    sys.stdout.reconfigure(line_buffering=True)

    from ingestd.device.loader import prepare_opencl_environment

    prepare_opencl_environment()
    from benchmarks.bench import Bench
    from benchmarks.cases import CASES, usual_cases
    from benchmarks.runner import started_together
    from benchmarks.targets import QUICK_GROUPS, targets_for

    if options.list:
        print(f"{'targets':16} the cases that have a target, except `sustained`; prints only their verdicts")
        print("\n".join(f"{name:16} {case.__doc__}" for name, case in CASES.items()))
        return 0
    if unknown := [name for name in options.cases if name not in {*CASES, "targets"}]:
        parser.error(f"unknown case {unknown[0]}; see --list")
    chosen = options.cases or usual_cases()
    groups = [group for name in chosen for group in (QUICK_GROUPS if name == "targets" else [[name]])]
    new_bench = functools.partial(Bench, options.device, options.seconds, options.runs, options.baseline)
    description = new_bench().describe()
    print(_brief(description))
    report = {"version": 2, **description, "cases": {}}
    options.output.mkdir(parents=True, exist_ok=True)

    failed, verdicts = [], Counter()
    for group in groups:
        with started_together({name: CASES[name] for name in group}, new_bench) as runs:
            for run in runs:
                case_began = time.monotonic()
                figures = report["cases"][run.name] = {}
                for label, value in run.measure():
                    figures[label] = _rounded(value)
                    if run.name in chosen:
                        print(f"{run.name} | {label}: {_brief(value)}")
                (options.output / "results.json").write_text(json.dumps(report, indent=1) + "\n")
                verdicts.update(_print_verdicts(run.name, targets_for(run.name, figures), figures))
                print(f"{run.name} took {time.monotonic() - case_began:.0f} s")
                if run.has_failed:
                    failed.append(run.name)
    failures = f"; failed: {' '.join(failed)}" if failed else ""
    totals = "".join(f"; {verdict}: {count}" for verdict, count in verdicts.items())
    print(f"{time.monotonic() - began:.0f} s in all{totals}" + failures)
    if importlib.util.find_spec("matplotlib"):
        from benchmarks import charts

        charts.draw(report, options.output)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
