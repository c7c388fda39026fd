"""jailer's speed and memory, beside the alternatives. Run `python -m benchmarks --help`."""

import sys
from pathlib import Path

# Some groups use the tests' helpers, which import each other by their plain names.
sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
