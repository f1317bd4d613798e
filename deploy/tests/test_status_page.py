"""The status page in Chromium, as a real node serves it. Some tests replace status.json with a cluster of their own."""

import re

import pytest
from playwright.sync_api import expect
from pods import SECURE, Release
from support.cluster import Cluster
from support.waiting import PATIENCE, wait_for
from tools import PASSWORD

MARKUP = "<img src=x onerror=alert(1)><b>&amp;</b>"
NONE = "\N{EN DASH}"
expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture
def page(browser):
    context = browser.new_context(ignore_https_errors=True)
    page, faults = context.new_page(), []
    page.set_default_timeout(PATIENCE * 1000)
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: (faults.append(dialog), dialog.dismiss()))
    page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
    yield page
    context.close()
    assert not faults


@pytest.fixture(scope="module")
def dev(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("dev")) as cluster:
        yield cluster


def bucket(number, **changes):
    state = {"table": "fluss.t", "partition": None, "bucket": number, "leader": 1, "standby": 2}
    offsets = {"high_watermark": 0, "follower_lag": 0, "standby_lag": 0}
    return state | {"isr": [1, 2], "replicas": [1, 2]} | offsets | changes


def table(name, **changes):
    rates = {"reads_per_second": 0, "writes_per_second": 0}
    return {"table": name, "rows": 0, "size_bytes": 0, "lake_lag_ms": None, "unmeasured_buckets": 0} | rates | changes


@pytest.fixture
def show(page, dev):
    """Opens the page on the real node's status with `changes`, and returns that status for further changes."""

    def show(**changes):
        url = f"http://{dev.nodes[1].http}/"
        status = page.request.get(f"{url}status.json").json() | changes
        page.route("**/status.json", lambda route: route.fulfill(json=status))
        page.goto(url)
        return status

    return show


def test_it_follows_a_cluster_through_a_failure(page, tmp_path):
    with Cluster(tmp_path, servers=3) as cluster:
        requests, url = [], f"http://{cluster.nodes[1].http}/"
        page.on("request", lambda request: requests.append((request.method, request.url)))
        page.goto(url)
        expect(page.locator("#omitted")).to_have_text("No buckets yet.")

        cluster.cli("table", "create", "t", "--columns", "id BIGINT", "--key", "id", "--buckets", 6)
        cluster.wait_green()
        expect(page.locator(".cell")).to_have_text([str(leader) for leader in cluster.leaders("t")])
        expect(page.locator("#status")).to_have_text("GREEN")
        expect(page.locator("#synced")).to_have_text("18 / 18")
        expect(page.locator("#quorum tr")).to_contain_text(["leader"])
        page.get_by_role("button", name="Standby").click()
        expect(page.locator(".cell")).to_have_text([str(b["standby"]) for b in cluster.cli("buckets", "t")])

        def writes_show():
            cluster.put("t", [{"id": key} for key in range(100)])
            return re.match("[1-9]", page.locator("#rate").inner_text())

        wait_for("throughput", writes_show)
        expect(page.locator("#rate")).to_have_text("0")

        expect(page.locator("#tables td").nth(1)).to_have_text("100")
        expect(page.locator("#backup")).to_contain_text("ago")
        expect(page.locator("#servers tr").first).to_contain_text(re.compile(r"iB \(\d+%\).*MiB / "))

        cluster.nodes[3].kill()
        expect(page.locator("#status")).to_have_text("YELLOW")
        expect(page.locator("#reasons li")).to_have_text([re.compile("server 3 is down.* and 4 more")])
        expect(page.locator("#servers tr").nth(2)).to_contain_text("down")
        expect(page.locator(".cell.short")).to_have_count(6)

        cluster.cli("table", "alter", "t", "--option", "table.min-in-sync-replicas=3")
        expect(page.locator("#status")).to_have_text("RED")
        expect(page.locator("#count-note")).to_have_text("6 refusing writes")
        expect(page.locator(".cell.refusing")).to_have_count(6)

        cluster.nodes[0].kill()
        expect(page.locator("#status")).to_have_text("UNKNOWN")
        expect(page.locator("#error")).to_contain_text("coordinator")
        cluster.nodes[1].kill()
        expect(page.locator("#error")).to_contain_text("out of date")
        for number in (0, 1, 3):
            cluster.nodes[number].spawn()
        expect(page.locator("#status")).to_have_text("GREEN")
        expect(page.locator("#error")).to_be_hidden()
        assert set(requests) == {("GET", url), ("GET", f"{url}status.json")}


def test_a_reader_sees_it_on_a_coordinator_over_tls(page, tmp_path):
    with Release(tmp_path, *SECURE, "coordinator.replicas=1", "server.replicas=1") as release:
        address = release.coordinators[0].address("http")
        assert page.request.get(f"https://{address}/").status == 401
        page.goto(f"https://gate:{PASSWORD}@{address}/")
        expect(page.locator("#status")).to_have_text("GREEN")
        expect(page.locator("#node")).to_contain_text("coordinator 0")


def test_markup_in_any_text_stays_text(page, show):
    status = show(
        buckets=[bucket(0, table=MARKUP, partition=MARKUP)],
        reasons=[MARKUP, f"{MARKUP} bucket 0: why"],
        tables=[table(MARKUP)],
        error=MARKUP,
        status=MARKUP,
    )
    status["node"]["version"] = status["quorum"]["voters"][0]["address"] = MARKUP
    status["servers"][0] |= {"address": MARKUP, "rack": MARKUP, "version": MARKUP}
    page.locator(".cell").hover()
    for place in ("#status", "#node", "#error", "#reasons", "#servers", "#tables", ".name", "#detail", "#quorum"):
        expect(page.locator(place)).to_contain_text(MARKUP)
    assert page.locator("img, b").count() == 0


def test_five_thousand_buckets_can_be_searched_with_trouble_first(page, show):
    buckets = [bucket(n % 10, table=f"fluss.t{n // 1000}", partition=f"day{n // 10}") for n in range(5000)]
    buckets[4321] |= {"leader": None}
    buckets[2000] |= {"isr": [1], "follower_lag": 500_000}
    show(buckets=buckets, buckets_omitted=1234, status="RED")
    expect(page.locator(".cell")).to_have_count(5000)
    expect(page.locator(".name")).to_have_text([f"fluss.t{n}" for n in (4, 2, 0, 1, 3)])
    expect(page.locator("#count")).to_have_text("6,234")
    expect(page.locator("#omitted")).to_contain_text("1,234 buckets left out")
    page.locator(".cell.leaderless").hover()
    expect(page.locator("#detail")).to_contain_text("fluss.t4 partition day432 bucket 1 · leader none")
    page.locator("#map").press("ArrowRight")
    expect(page.locator("#detail")).to_contain_text("day432 bucket 2 · leader 1")
    page.get_by_role("button", name="Lag", exact=True).click()
    expect(page.locator(".cell.lag3.short")).to_have_count(1)
    page.get_by_role("searchbox").fill("DAY432")
    expect(page.locator(".cell")).to_have_count(10)


def test_thousands_of_tables_are_cut_to_a_page_on_a_narrow_screen(page, show):
    page.set_viewport_size({"width": 360, "height": 700})
    show(buckets=[bucket(0, table=f"fluss.{'long' * 20}{n}") for n in range(3000)])
    expect(page.locator("#omitted")).to_have_text("Filter to see 2,800 more tables.")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.get_by_role("searchbox").fill("long2999")
    expect(page.locator(".group")).to_have_count(1)


def test_a_bucket_that_appears_or_returns_is_not_throughput(page, show):
    status = show(buckets=[bucket(0, high_watermark=900), bucket(1, high_watermark=900)])
    expect(page.locator("#rate")).to_have_text("0")
    for first, count in ((None, 3), (900, 4)):
        others = [bucket(number, high_watermark=5) for number in range(1, count)]
        status["buckets"] = [bucket(0, high_watermark=first), *others]
        expect(page.locator(".cell")).to_have_count(count)
        assert page.evaluate("recentRates.every(rate => rate === 0)")


def test_tables_are_ranked_by_the_chosen_measure(page, show):
    big, hot = table("big", size_bytes=3 << 29), table("hot", writes_per_second=1234.4, unmeasured_buckets=1)
    show(tables=[hot, table("late", lake_lag_ms=90_000), big], tables_omitted=7)
    first = page.locator("#tables tr").first.locator("td")
    expect(first).to_have_text(["big", "0", "1.5 GiB", "0", "0", NONE])
    page.get_by_role("button", name="Writes/s").click()
    expect(first).to_have_text(["hot", "≥ 0", "≥ 0 B", "0", "1,234", NONE])
    page.get_by_role("button", name="Lake lag").click()
    expect(first).to_have_text(["late", "0", "0 B", "0", "0", "1.5 min"])
    expect(page.locator("#tables-note")).to_contain_text("7 smaller")
