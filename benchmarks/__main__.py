"""`python -m benchmarks NAME`."""

import argparse
import json

from benchmarks import experts
from benchmarks.timing import environment
from sut.tables import print_table

BENCHMARKS = {"experts": experts.run}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("name", choices=BENCHMARKS)
    parser.add_argument("--json", action="store_true", help="print results as JSON")
    parser.add_argument("--tokens", type=int, default=2048, help="default: 2048")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--repeats", type=int, default=9, help="default: 9")
    arguments = parser.parse_args()
    if min(arguments.tokens, arguments.repeats) < 1:
        parser.error("--tokens and --repeats must be at least 1")

    result = BENCHMARKS[arguments.name](arguments.tokens, arguments.dtype, arguments.repeats)
    if arguments.json:
        print(json.dumps(result | environment(), indent=2))
        return
    columns = ("median_ms", "q1_ms", "q3_ms", "compile_seconds")
    rows = [(name, *(f"{time[c]:.2f}" for c in columns)) for name, time in result["times"].items()]
    print_table(("case", *columns), rows)
    print()
    print_table(("ratio", ""), [(name, f"{x:.2f}") for name, x in result["ratios"].items()])


if __name__ == "__main__":
    main()
