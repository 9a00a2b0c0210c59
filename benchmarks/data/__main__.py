"""Measure Covey's data layer on generated data. Each step runs in a fresh process and prints one line of JSON."""

import json
import os
import subprocess
import sys
from argparse import SUPPRESS, ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory

SUITES = {
    "flair": ["flair.write", "flair.convert", "flair.train_on_tfrecords", "flair.train_on_store"],
    "sentences": [
        "sentences.write",
        "sentences.write_tenth",
        "sentences.pool",
        "sentences.pool_tenth",
        "sentences.speed",
    ],
    "sentences-import": ["sentences.write_parquet", "sentences.import_parquet"],
    "crowd": ["crowd.write", "crowd.sample", "crowd.write_csv", "crowd.import_csv"],
}


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.data", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(SUITES)}, or their steps (default: all)")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the generated files (about 15 GB) here")
    parser.add_argument("--step", help=SUPPRESS)
    options = parser.parse_args()
    if options.step:
        module, name = options.step.split(".")
        figures = getattr(__import__(f"benchmarks.data.{module}", fromlist=[name]), name)(options.keep)
        print(json.dumps({"step": options.step, **figures}), flush=True)
        return
    steps = [step for name in options.names or SUITES for step in SUITES.get(name, [name])]
    for step in set(steps) - {step for own in SUITES.values() for step in own}:
        parser.error(f"unknown name {step!r}")
    with TemporaryDirectory(prefix="covey-benchmark-") as scratch:
        folder = (options.keep or Path(scratch)).resolve()
        folder.mkdir(exist_ok=True)
        for step in steps:
            command = [sys.executable, "-m", "benchmarks.data", "--step", step, "--keep", str(folder)]
            subprocess.run(command, env=os.environ | {"COVEY_CACHE": str(folder / "cache")}, check=True, timeout=3600)


main()
