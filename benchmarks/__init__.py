"""Shardwell's benchmarks. They start their clusters as the tests do."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "python/tests"))
