"""Which NICs carry the bytes, and what callers notice of those that cannot. The devices are stand-ins."""

import pytest

from cluster import wait_for
from fabric import MIB


def with_rails(host, networks, layer="InfiniBand"):
    """Neither the names nor the addresses of these NICs give their networks away."""
    for number, network in enumerate(networks):
        host.add_nic(f"mlx5_{number}", network, layer=layer)
    return host


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(range(1, 9), range(2, 9)), ([6], range(1, 9)), (range(1, 9), [3]), ([1, 2, 3], [3, 1, 2])],
    ids=["the node lacks a port", "one NIC here", "one NIC there", "another order"],
)
def test_the_nics_that_reach_each_other_are_found(fabric, ours, theirs):
    with_rails(fabric.host("node"), theirs).start_node()
    host = with_rails(fabric.host("client"), ours)
    client = host.connect()
    wired = {(f"mlx5_{ours.index(net)}", f"mlx5_{theirs.index(net)}") for net in ours if net in theirs}
    wait_for(lambda: client("round_trips(8)") and fabric.rails("client") == wired, "every rail is used")
    assert client("round_trips(20)") == ["rdma"] and client("store.traffic().rdma_fallbacks") == 0
    assert fabric.payload(lost=1) == [] and host.log.read_text() == ""

    state, detail = host.doctor()["node"]
    assert state == ("ok" if len(wired) == len(ours) else "warning")
    assert all(f"{our}:1:0 to {their}:1" in detail for our, their in wired)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"network": 0}, {"network": 0}),
        ({"switch_mtu": 1024}, {"switch_mtu": 1024}),
        ({}, {"longest_read": 1}),
        ({}, {"layer": "InfiniBand"}),
    ],
    ids=["no RoCE", "small MTU at the switch", "one direction", "another link layer"],
)
def test_no_value_takes_a_fabric_that_does_not_work(fabric, ours, theirs):
    fabric.host("node").add_nic("a", **theirs).add_nic("b", **theirs).start_node()
    host = fabric.host("client").add_nic("a", **ours).add_nic("b", **ours)
    client = host.connect()
    client.wait_for_fallback()
    assert client("round_trips(20)") == ["tcp"] and fabric.payload() == []
    assert host.log.read_text().count("\n") == host.log.read_text().count("using TCP for node") == 1

    findings = host.doctor()
    assert findings["RDMA"][0] == findings["node"][0] == "warning" and "no path works" in findings["node"][1]


def test_a_client_that_refuses_tcp_gets_the_cause_and_recovers(fabric):
    node = fabric.host("node").add_nic("a", network=0)
    node.start_node()
    host = fabric.host("client").add_nic("a")
    client = host.connect(transport="rdma", timeout=3)
    assert "from a:1:1 to a:1 of 127.0.0.1" in client("round_trips()") and fabric.payload() == []
    assert host.run("doctor", "--transport", "rdma").returncode == 1
    node.change("a", network=1)
    client.wait_for_rdma()
    assert client("store.traffic().tcp_written") == 0


def test_a_fabric_that_dies_stalls_one_request_and_is_used_again_when_it_is_back(fabric):
    nodes = [with_rails(fabric.host(name), [1, 2, 3]) for name in ("first", "second")]
    for node in nodes:
        node.start_node()
    host = with_rails(fabric.host("client"), [1, 2, 3])
    client = host.connect()

    def put_on_both():
        return client("[store.upsert(n, bytes(9999), prefer=n) and None for n in ('first', 'second') * 3]")

    def have_read():
        return all(len(fabric.rails(node.name)) == 3 for node in nodes)

    wait_for(lambda: put_on_both() and have_read(), "every rail is used")
    for number in range(3):
        host.change(f"mlx5_{number}", network=0)
    assert put_on_both() == [None] * 6 and client("round_trips(20)") == ["tcp"]
    assert len(fabric.payload(lost=1)) == 1
    for number in range(3):
        host.change(f"mlx5_{number}", network=number + 1)
    client.wait_for_rdma()


@pytest.mark.parametrize("transport", ["auto", "rdma"])
def test_the_other_rails_go_on_when_one_dies(fabric, transport):
    node = with_rails(fabric.host("node"), [1, 2])
    node.start_node()
    client = with_rails(fabric.host("client"), [1, 2]).connect(transport=transport)
    wait_for(
        lambda: client("round_trips(3)") and len(fabric.rails("node") | fabric.rails("client")) == 2, "both"
    )
    node.change("mlx5_1", network=0)
    wait_for(lambda: client("round_trips()") and fabric.payload(lost=1), "a request meets the dead rail")
    client.wait_for_rdma()
    assert client("round_trips(20)") == ["rdma"] and len(fabric.payload(lost=1)) == 1


def test_a_call_that_ends_before_the_verbs_report_a_dead_rail_spares_the_next(fabric):
    node = fabric.host("node").add_nic("a")
    node.start_node()
    client = fabric.host("client").add_nic("a").connect(timeout=1.5)
    client.wait_for_rdma()
    node.change("a", network=0)
    wait_for(lambda: client("round_trips()") == ["tcp"], "TCP takes over")
    assert len(fabric.payload(lost=1)) == 1


def test_a_node_that_stages_and_its_disk_are_probed_too(fabric, tmp_path):
    node = fabric.host("node").add_nic("a", small_regions=True)
    node.start_node("--memory", "2MiB", "--disk", tmp_path / "disk", "--disk-size", "16MiB")
    client = fabric.host("client").add_nic("a").connect(transport="rdma")
    assert client("round_trips()") == ["rdma"] and "staged" in node.log.read_text()
    size = MIB // 2
    assert client(f"[store.put(str(n), bytes([n]) * {size}) and None for n in range(8)]") == [None] * 8
    assert client("['disk'] in [store.stat(str(n)).parts[0].tiers for n in range(8)]")
    assert client(f"[store.get(str(n)) == bytes([n]) * {size} for n in range(8)]") == [True] * 8


@pytest.mark.parametrize(("ours", "theirs"), [(1, 1), (1, 0), (0, 1), (0, 0)])
def test_infiniband_gets_a_global_routing_header_if_either_port_requires_one(fabric, ours, theirs):
    fabric.host("node").add_nic("a", layer="InfiniBand", grh_required=theirs).start_node()
    client = (
        fabric.host("client").add_nic("a", layer="InfiniBand", grh_required=ours).connect(transport="rdma")
    )
    assert client("round_trips()") == ["rdma"]
    assert {event["grh"] for event in fabric.events("connect")} == {ours or theirs}


UNUSABLE = {
    "EFA by sysfs": (
        "is an EFA",
        {"layer": "Unknown", "datagrams_only": 1, "files": {"device/vendor": "0x1d0f"}},
    ),
    "EFA by verbs": ("is an EFA", {"layer": "Unknown", "datagrams_only": 1, "vendor": 0x1D0F}),
    "iWARP": ("iWARP", {"files": {"node_type": "4: RNIC"}}),
    "another": ("cannot make a reliable queue pair", {"datagrams_only": 1}),
}


@pytest.mark.parametrize(("cause", "traits"), UNUSABLE.values(), ids=UNUSABLE)
def test_a_device_without_reliable_connections_is_named_and_left_out(fabric, cause, traits):
    node, host = (fabric.host(name).add_nic("rdmap0s6", **traits) for name in ("node", "client"))
    assert node.start_node()["rdma_ports"] == 0
    client = host.connect()
    assert client("round_trips()") == ["tcp"] and client("store.traffic().rdma_fallbacks") == 0
    assert fabric.events("register") == [] and cause in node.log.read_text() and cause in host.log.read_text()
    state, detail = host.doctor()["RDMA"]
    assert state == "warning" and cause in detail and "rdmap0s6" in detail
    refused = node.run("node", "--memory", "1MiB", "--transport", "rdma")
    assert refused.returncode == 1 and cause in refused.stderr
