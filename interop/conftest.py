import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[1] / "python/tests"))
pytest.register_assert_rewrite("scenarios")
