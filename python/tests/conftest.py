import contextlib
import os

import pytest

import namespaces
import shardwell
from cluster import Cluster
from fabric import Fabric, build_libraries
from mooncake_helpers import join


@pytest.fixture
def make_cluster(tmp_path):
    with contextlib.ExitStack() as stack:

        def make(masters=1, nodes=(), memory="64MiB", master_flags=(), launcher=()):
            cluster = stack.enter_context(Cluster(tmp_path, masters, master_flags, launcher))
            for name in nodes:
                cluster.start_node(name, memory)
            return cluster

        yield make


@pytest.fixture
def token(monkeypatch):
    """This process and those that it starts have it."""
    monkeypatch.setenv("SHARDWELL_TOKEN", secret := "a-secret-that-must-not-show")
    return secret


@pytest.fixture(scope="session")
def shared_cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.start_node("only", "1GiB")
        yield cluster


@pytest.fixture(params=["embedded", "shm", "tcp"])
def store(request):
    """An empty store, reached by each path in turn."""
    if request.param == "embedded":
        opened = shardwell.open("1GiB" if request.node.get_closest_marker("large") else "64MiB")
    else:
        masters = request.getfixturevalue("shared_cluster").masters
        opened = shardwell.connect(masters, transport="tcp" if request.param == "tcp" else "auto")
    with opened:
        yield opened
        traffic = opened.traffic()
        unused = (
            (traffic.shm_read, traffic.shm_written)
            if request.param == "tcp"
            else (traffic.tcp_read, traffic.tcp_written)
        )
        assert unused == (0, 0), "bytes took the wrong path"
        opened.remove_prefix("")
        for model in {version.model for version in opened.versions()}:
            opened.remove_versions(model)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    import torch

    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    return request.param


@pytest.fixture
def network(tmp_path):
    if not namespaces.are_available():
        pytest.skip("needs iproute2 and the right to make network namespaces")
    with contextlib.ExitStack() as stack:
        yield namespaces.Network(stack, tmp_path / "hosts")


@pytest.fixture
def mooncake(shared_cluster):
    with contextlib.closing(join(shared_cluster.masters)) as store:
        yield store
    shared_cluster.observer.remove_prefix("")


@pytest.fixture(scope="session")
def standin_libraries(tmp_path_factory):
    return build_libraries(tmp_path_factory.mktemp("standin"))


@pytest.fixture
def fabric(standin_libraries, make_cluster):
    return Fabric(make_cluster(), standin_libraries)


def pytest_configure(config):
    config.addinivalue_line("markers", "large: needs a store of 1 GiB")
    config.addinivalue_line("markers", "rdma: needs the two Soft-RoCE devices of tools/rdma-lab")


def pytest_runtest_setup(item):
    # Some of them take links down, so they never run just because a device is there.
    if item.get_closest_marker("rdma") and not os.environ.get("SHARDWELL_TEST_RDMA"):
        pytest.skip("needs the RDMA lab: make test-rdma")
