import sys
from pathlib import Path

# The package `benchmarks` is in the checkout, and is never installed. It goes before tests/, whose folder of
# the same name would otherwise be taken for it.
sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
