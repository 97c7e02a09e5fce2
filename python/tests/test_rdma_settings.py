"""What our variables and Mooncake's do to the verbs calls. The devices are stand-ins."""

import pytest

from cluster import wait_for

PATH = {"gid_index": 3, "traffic_class": 106, "service_level": 5, "pkey_index": 1, "mtu": 1024}
OURS = {f"SHARDWELL_RDMA_{name.upper()}": f" {value} " for name, value in PATH.items()}
MOONCAKES = {
    "MC_GID_INDEX": "3",
    "MC_IB_TC": "106",
    "MC_IB_SL": "5\n",
    "MC_PKEY_INDEX": "1",
    "MC_MTU": "1024",
}
OVERRULED = {"MC_GID_INDEX": "1", "MC_IB_TC": "8", "MC_IB_SL": "1", "MC_PKEY_INDEX": "0", "MC_MTU": "512"}
DEFAULTS = {"gid_index": 1, "traffic_class": 0, "service_level": 0, "pkey_index": 0, "mtu": 4096}


@pytest.mark.parametrize(
    ("variables", "path"),
    [
        (MOONCAKES, PATH),
        (OURS | OVERRULED, PATH),
        ({"NCCL_IB_GID_INDEX": "3", "MC_IB_TC": "-1"}, DEFAULTS | {"gid_index": 3}),
        ({"NCCL_IB_GID_INDEX": "7", "MC_IB_SL": " "}, DEFAULTS),
    ],
    ids=["Mooncake's", "ours come first", "NCCL's index", "an index that is not there"],
)
def test_both_ends_of_a_connection_follow_the_variables(fabric, variables, path):
    fabric.host("node", **variables).add_nic("a").start_node()
    host = fabric.host("client", **variables).add_nic("a")
    client = host.start_python()
    client("(module := __import__('shardwell.compat.mooncake.store', fromlist='*')) and None")
    setup = f"'localhost', '', 0, 1 << 20, 'rdma', '', {fabric.cluster.masters!r}"
    assert client(f"(store := module.MooncakeDistributedStore()).setup({setup})") == 0
    assert client("store.put('key', bytes(9999))") == 0
    wait_for(lambda: client("store.get('key') == bytes(9999)") and fabric.payload(), "RDMA carries the bytes")
    connections = fabric.events("connect")
    assert fabric.events("connect", **path) == connections and host.log.read_text() == ""
    assert {event["host"] for event in connections} == {"node", "client"}


@pytest.mark.parametrize(
    "variables",
    [
        {"MC_MS_FILTERS": " MLX5_1, mlx5_2,"},
        {"MC_TE_FILTERS": "mlx5_1,mlx5_2"},
        {"MC_TE_FILTERS_EXCLUDE": "mlx5_0"},
    ],
)
def test_filters_keep_a_device_out_unless_it_is_named(fabric, variables):
    host = fabric.host("node", **variables).add_nic("mlx5_0").add_nic("mlx5_1").add_nic("mlx5_2")
    assert host.start_node()["rdma_ports"] == 2
    assert {event["device"] for event in fabric.events("register")} == {"mlx5_1", "mlx5_2"}
    findings, [variable] = host.doctor("--rdma-devices", "mlx5_0"), variables
    assert findings["RDMA"] == ("ok", "mlx5_0:1:1") and variable in findings["RDMA variables"][1]


@pytest.mark.parametrize(
    ("variable", "value", "is_usable"),
    [
        ("MC_IB_SL", "16", True),
        ("MC_MTU", "1500", True),
        ("MC_IB_TC", "high", True),
        ("MC_RETRY_CNT", "20", True),
        ("MC_FORCE_TCP", "1", True),
        ("MC_MS_FILTERS", "a,typo", True),
        ("MC_GID_INDEX", "7", False),
        ("MC_PKEY_INDEX", "2", False),
        ("MC_PKEY_INDEX", "9", False),
        ("MC_IB_PORT", "2", False),
    ],
)
def test_a_variable_that_cannot_be_followed_is_named(fabric, variable, value, is_usable):
    host = fabric.host("node", **{variable: value}).add_nic("a")
    assert host.start_node()["rdma_ports"] == is_usable and variable in host.log.read_text()
    state, detail = host.doctor()["RDMA variables"]
    assert state == "warning" and variable in detail


def test_a_bad_value_of_our_own_is_refused(fabric):
    for variable in [*OURS, "SHARDWELL_RDMA_RELAXED_ORDERING"]:
        result = fabric.host(variable[15:], **{variable: "70000"}).run("node", "--memory", "1MiB")
        assert result.returncode != 0 and f"{variable} is " in result.stderr


@pytest.mark.parametrize(
    ("variables", "is_refused", "is_relaxed"),
    [
        ({}, False, True),
        ({}, True, False),
        ({"MC_IB_PCI_RELAXED_ORDERING": "0"}, False, False),
        ({"SHARDWELL_RDMA_RELAXED_ORDERING": " Off", "MC_IB_PCI_RELAXED_ORDERING": "1"}, False, False),
    ],
)
def test_memory_has_relaxed_ordering_where_it_can(fabric, variables, is_refused, is_relaxed):
    fabric.host("node", MC_MAX_MR_SIZE="16777216", **variables).add_nic(
        "a", refuses_relaxed=is_refused
    ).start_node()
    assert [(event["bytes"], event["relaxed"]) for event in fabric.events("register")] == [
        (16 << 20, is_relaxed)
    ] * 2
