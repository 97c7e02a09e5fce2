"""The hit ratios that real masters predict."""

import random

import pytest

from cluster import wait_for
from wire import samples, scrape

BLOCK = bytes(4096)


def predictions(cluster, namespace="default", master=None):
    metrics = scrape(cluster.http[master or cluster.leader()])
    return [metrics.get(("predicted_hit_ratio", namespace, factor)) for factor in ("0.5", "2", "4", "8")]


def replay(store, requests):
    hits = 0
    for keys in requests:
        cached = [*store.batch_exists(keys), False].index(False)
        assert store.batch_get(keys[:cached]) == [BLOCK] * cached
        store.batch_put(keys[cached:], [BLOCK] * (len(keys) - cached))
        hits += cached
    return hits / sum(map(len, requests))


def test_predictions_match_replays_with_more_memory(make_cluster):
    documents = random.Random(1).choices(range(400), [1 / (rank + 20) for rank in range(400)], k=1200)
    requests = [[f"{document}/{block}" for block in range(8)] for document in documents]
    clusters = [make_cluster(nodes="a", memory=f"{size}MiB") for size in (2, 4, 8)]
    ratios = [replay(cluster.observer, requests) for cluster in clusters]
    assert ratios[0] + 0.1 < ratios[1] < ratios[2] - 0.1
    wait_for(lambda: predictions(clusters[0])[1:3] == pytest.approx(ratios[1:], abs=0.03), "it has caught up")
    for sample in samples(clusters[0].http[clusters[0].masters]):
        assert "predicted" not in sample.name or sample.labels.keys() == {"namespace", "capacity"}


def test_the_leader_predicts_for_each_namespace_and_a_new_one_starts_afresh(make_cluster):
    cluster, keys, name = make_cluster(masters=3, nodes="a"), list(map(str, range(100))), 'a "team"'
    team, first = cluster.connect(namespace=name), cluster.leader()
    wait_for(lambda: replay(cluster.observer, [keys]) and predictions(cluster)[0], "the leader predicts")
    replay(team, [keys] * 4)
    wait_for(lambda: predictions(cluster, name) == pytest.approx([0.75] * 4, abs=0.01), "it counts the team")
    assert [master for master in cluster.addresses if predictions(cluster, name, master)[0]] == [first]

    cluster.kill(first)
    wait_for(lambda: replay(team, [keys]) and predictions(cluster, name) == [1] * 4, "the next one predicts")
