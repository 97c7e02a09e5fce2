"""Readers serve readers: hosts are network namespaces, and the bytes are counted on their links."""

import contextlib
import signal

import pytest

from relaying import Fleet

SIZE = 24 << 20


@pytest.fixture
def fleet(network, token):
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(Fleet(network, SIZE, **options))


def test_16_readers_on_8_hosts_cost_the_source_one_copy_and_each_host_one(fleet):
    fleet = fleet(hosts=8)
    for options, share in [({}, 1), ({"in_place": True}, 1), ({"delta": True}, 1), ({"delta": True}, 0.1)]:
        fleet.publish(**options)
        source, received = fleet.pull()
        assert source < 1.2 * share * SIZE and max(received) < 1.3 * share * SIZE, options
    fleet.publish()
    assert fleet.pull(relay=False)[0] > 8 * SIZE
    fleet.remove_versions()


def test_readers_in_containers_of_one_host_fetch_one_copy_between_them(fleet, tmp_path):
    fleet = fleet(hosts=2, sockets=tmp_path)
    fleet.publish()
    assert fleet.pull()[0] < 1.2 * SIZE
    received = [fleet.network.traffic(pod)["rx"] for pod in fleet.pods]
    assert max(sum(received[:2]), sum(received[2:])) < 1.3 * SIZE


def test_a_relay_that_dies_or_freezes_costs_the_others_a_retry(fleet):
    fleet = fleet(hosts=3)
    fleet.publish()
    fleet.pull(fleet.readers[:2])
    fleet.nodes[0].kill()
    assert fleet.pull(fleet.readers[2:4])[0] < 1.2 * SIZE
    fleet.nodes[1].send_signal(signal.SIGSTOP)
    assert fleet.pull(fleet.readers[4:])[0] < 2.2 * SIZE


@pytest.mark.parametrize("options", [{"memory": "4MiB"}, {"master_flags": ["--eviction", "off"]}], ids=str)
def test_without_room_for_copies_readers_still_get_the_step(fleet, options):
    fleet = fleet(hosts=2, **options)
    fleet.publish()
    # At worst each reader fetches whole chunks once, and finds that it cannot keep them.
    assert fleet.pull()[0] < 1.1 * len(fleet.readers) * SIZE
    fleet.remove_versions()


def test_an_open_version_is_pulled_while_the_masters_are_down(fleet):
    fleet = fleet(hosts=1)
    fleet.publish()
    fleet.ask("globals().update(hurried=shardwell.connect(sys.argv[3], timeout=3))", fleet.readers)
    fleet.ask("globals().update(version=hurried.version('m'))", fleet.readers)
    fleet.master.kill()
    assert fleet.ask("train(1) or bool((version.get('w') == weight).all())", fleet.readers)
