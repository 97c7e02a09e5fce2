"""How GPU memory is given to NICs, and to which. The GPU and the NICs are stand-ins."""

import pytest

from cluster import wait_for
from fabric import MIB

SWITCH = "pci0000:10/0000:10:01.0/0000:11:00.0"


def lend_gpu(node):
    node.start_node("--memory", "1MiB", "--gpu-memory", str(4 * MIB + 4096))
    wait_for(lambda: len(node.cluster.nodes()) == 2, "the GPU joins")


def with_gpu(host, **traits):
    """Only `near` shares the GPU's switch. All are on its NUMA node."""
    host.add_pci(f"{SWITCH}/0000:12:00.0/0000:1b:00.0")
    host.add_nic("bridge", pci="pci0000:10/0000:10:02.0/0000:1d:00.0", **traits)
    host.add_nic("near", pci=f"{SWITCH}/0000:12:01.0/0000:1c:00.0", **traits)
    return host.add_nic("other", pci="pci0000:20/0000:20:01.0/0000:21:00.0", **traits)


@pytest.mark.parametrize(
    ("traits", "page", "way"),
    [
        ({"dma_buf": 1, "peermem": 1}, 4096, "dma-buf"),
        ({"dma_buf": 1}, 65536, "dma-buf"),
        ({"peermem": 1}, 4096, "peermem"),
    ],
    ids=["dma-buf", "64 KiB pages", "nvidia-peermem"],
)
def test_a_gpu_tier_is_read_directly_by_its_nearest_nic(fabric, traits, page, way):
    node = with_gpu(fabric.host("node", STANDIN_PAGE=str(page)), **traits)
    lend_gpu(node)
    assert len(fabric.events("register", way=way, relaxed=1)) == 3 and "staged" not in node.log.read_text()
    client = fabric.host("client").add_nic("a").add_nic("b").connect(transport="rdma")
    # The stand-in GPU cannot copy, so staging would fail.
    assert client("round_trips(tier='gpu')") == ["rdma"]
    wait_for(
        lambda: client("len(store.get('key'))") and len(fabric.rails("client")) > 1, "both NICs are used"
    )
    assert fabric.rails("client") == {("a", "near"), ("b", "near")}


@pytest.mark.parametrize("variables", [{}, {"STANDIN_NO_GPUDIRECT": "1"}], ids=["no module", "an unfit GPU"])
def test_a_gpu_tier_that_no_nic_takes_starts_and_says_what_was_tried(fabric, variables):
    node = fabric.host("node", **variables).add_nic("a", dma_buf=bool(variables))
    lend_gpu(node)
    assert all(word in node.log.read_text() for word in ("staged", "dma-buf", "nvidia-peermem"))


def test_a_callers_gpu_buffer_takes_the_nearest_nic_that_works(fabric):
    fabric.host("node").add_nic("a").start_node()
    host = with_gpu(fabric.host("client"), dma_buf=1)
    client = host.connect(transport="rdma")
    assert client("store.put('key', b'x' * 100_000) and None") is None
    wait_for(
        lambda: client("round_trips(3)") and len(fabric.rails("client")) == 3, "all NICs are known to work"
    )

    client("(cuda := ctypes.CDLL('libcuda.so.1'), gpu := ctypes.c_uint64()) and None")
    client("cuda.cuMemAlloc_v2(ctypes.byref(gpu), ctypes.c_size_t(2 << 20))")
    client("store._client.register(gpu.value, 2 << 20)")

    def nics_of_loads():
        client("(value := os.urandom(50_000), store.upsert('key', value)) and None")
        before = len(fabric.payload(host="client", lost=0))
        assert (
            client("[store._client.get_addresses([('key', [gpu.value], [50_000])])[0] for _ in range(6)]")
            == [50_000] * 6
        )
        assert client("ctypes.string_at(gpu.value, 50_000) == value")
        return {read["device"] for read in fabric.payload(host="client", lost=0)[before:]}

    assert nics_of_loads() == {"near"}
    host.change("near", network=0)
    wait_for(lambda: nics_of_loads() == {"bridge"}, "the next nearest takes over")
