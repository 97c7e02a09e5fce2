import contextlib
import os
import sys
from pathlib import Path

import pytest

# LMCache and vLLM would report their use.
os.environ["DO_NOT_TRACK"] = "1"
sys.path.insert(0, str(Path(__file__).parents[1] / "python/tests"))
pytest.register_assert_rewrite("vllm_engine", "scenarios")


@pytest.fixture
def cluster(tmp_path):
    from cluster import Cluster

    with Cluster(tmp_path, master_flags=["--node-ttl", "3s"]) as cluster:
        cluster.start_node("node", "256MiB")
        yield cluster


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"


@pytest.fixture
def start(cluster, folder):
    """Starts a vLLM engine on the model in `folder`. It joins `cluster` unless told otherwise."""
    from vllm_engine import Engine

    with contextlib.ExitStack() as stack:
        yield lambda model=None, folder=folder, **options: stack.enter_context(
            Engine(folder, model, **{"masters": cluster.masters} | options)
        )
