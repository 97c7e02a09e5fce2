"""The status page, in a real browser."""

import shutil

import numpy as np
import pytest

from cluster import run
from shardwell.vllm._settings import Settings

MARKUP = ['<img src=x onerror="document.title=1">', "</td><script>document.title=2</script>", "a&amp;b ✓"]


@pytest.fixture
def page(token):
    api = pytest.importorskip("playwright.sync_api")
    program = shutil.which("chromium") or pytest.skip("needs chromium")
    api.expect.set_options(timeout=60_000)
    with api.sync_playwright() as playwright, playwright.chromium.launch(executable_path=program) as browser:
        credentials = {"username": "me", "password": token}
        yield browser.new_page(http_credentials=credentials, viewport={"width": 1280, "height": 900})


def test_the_page_shows_the_cluster_and_keeps_markup_as_text(page, make_cluster, tmp_path):
    from playwright.sync_api import expect

    cluster = make_cluster(masters=3, nodes=["<b>node</b>"])
    cluster.start_node("gpu-host-2", "64MiB", "--disk", tmp_path / "disk", "--disk-size", "256MiB")
    store, other = cluster.connect(), cluster.connect(namespace="<i>team</i>")
    store.batch_put(MARKUP, [bytes(4 << 20)] * 3, replicas=2)
    store.publish("<u>model</u>", 7, {"weight": np.zeros((512, 1024), "float32")})
    other.batch_put([f"block/{i:03}" for i in range(150)], [bytes(1 << 16)] * 150)
    assert run("quota", "<i>team</i>", "32MiB", "--masters", cluster.masters).returncode == 0
    engine = Settings(cluster.masters).connect("<b>served</b>", None)
    engine.count_engine()
    engine.count_request(3000, 1000)

    follower = next(address for address in cluster.addresses if address != cluster.leader())
    origin, requests, errors = f"http://{cluster.http[follower]}/", [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(origin)

    def column(table, number=1):
        return expect(page.locator(f"#{table} td:nth-child({number})"))

    column("keys").to_have_text(sorted(MARKUP))
    column("nodes").to_have_text(["<b>node</b>", "gpu-host-2", "gpu-host-2/disk"])
    column("masters").to_have_text(sorted(cluster.addresses))
    expect(page.locator("#masters .leader")).to_have_count(1)
    expect(page.locator("#versions td")).to_have_text(["<u>model</u>", "7", "1", "2.0 MiB"])
    expect(page.locator("#engines td")).to_contain_text(["<b>served</b>", "1", "3,000", "1,000", "75%"])
    expect(page.locator("#namespaces")).to_contain_text("9.4 MiB of 32.0 MiB")
    while "get: 75%" not in page.inner_text("#hits") or "L" not in page.get_attribute("#hits path", "d"):
        store.batch_get([*MARKUP, "absent"])
        store.batch_exists([MARKUP[0], "absent"])
    expect(page.locator("#throughput figcaption")).to_contain_text("iB/s")
    for _ in range(3):
        other.batch_exists([f"block/{i:03}" for i in range(200)])
    expect(page.locator("#sizing tr", has_text="<i>team</i>").locator("td")).to_have_text(
        ["<i>team</i>", *["75%"] * 5]
    )
    expect(page.locator("#curve circle")).to_have_count(5)
    page.screenshot(path=tmp_path / "page.png", full_page=True)
    assert page.title() == "Shardwell" and page.locator("main :is(img, script, b, i, u)").count() == 0

    page.fill("#prefix", "a&amp")
    page.press("#prefix", "Enter")
    column("keys").to_have_text([MARKUP[2]])
    page.fill("#prefix", "block/")
    page.select_option("#namespace", "<i>team</i>")
    expect(page.locator("#keys caption")).to_have_text("These are the first 100.")
    expect(page.locator("#curve figcaption")).to_have_text("<i>team</i>")
    cluster.kill(follower)
    expect(page.locator("#trouble")).to_contain_text("out of date")
    assert not errors and all(url.startswith(origin) for url in requests)
