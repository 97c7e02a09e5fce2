"""A key that many read gets cached replicas. Hosts are network namespaces, and bytes are counted on links."""

from cluster import wait_for
from hot_readers import HOSTS, HotReaders

SIZE = 1 << 20


def test_readers_come_to_read_a_hot_key_on_their_own_hosts(network, token, tmp_path):
    fleet = HotReaders(network, tmp_path, SIZE, "32MiB", pin="hard")
    fleet.ask_all("read(3)")
    assert fleet.ask("holders()") == ["first"]
    fleet.ask_all("read(1)")
    wait_for(lambda: fleet.ask("holders()") == ["first", *HOSTS], "each host has a replica")
    fleet.ask_all("read(50)")
    assert network.traffic("first")["tx"] < 0.1 * 8 * 54 * SIZE

    # The pin does not hold the cached replica against the objects of its host.
    fleet.ask("store.batch_put(map(str, range(31)), [value] * 31, pin='hard', prefer='h0')")
    fleet.ask("store.put('last', value, pin='hard', prefer='h0')")
    assert fleet.ask("holders()") == ["first", *HOSTS[1:]]

    # A replica that is asked for is no cached one.
    fleet.ask("store.copy('prompt', 'h1')")
    assert fleet.ask("holders()") == ["first", "h1"]

    fleet.ask("store.upsert('prompt', b'new', prefer='first')")
    assert fleet.ask_all("store.get('prompt')") == [b"new"] * 8
    fleet.ask("store.remove_prefix('')")
    wait_for(lambda: fleet.ask("sum(node['used'] for node in store.status()['nodes'])") == 0, "all is freed")


def test_readers_without_a_node_spread_a_busy_nodes_key_over_others(network, token, tmp_path):
    fleet = HotReaders(network, tmp_path, 4 * SIZE, "64MiB", lenders=["other"])
    wait_for(lambda: fleet.ask_all("read(4)") and "other" in fleet.ask("holders()"), "a replica is made")
    before = network.traffic("other")["tx"]
    fleet.ask_all("read(10)")
    assert network.traffic("other")["tx"] - before > 20 * 4 * SIZE
