"""The console on a large store: each page's time, its longest script, and its load on Redis."""

import argparse
import contextlib
import functools
import html
import re
import statistics
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import redis

from benchmarks.cost import spent_us
from benchmarks.crowd import QUEUE, Crowd
from benchmarks.rig import ROOT, real_server
from fairqueue._console.pages import PAGES
from fairqueue.web._serving import serving

PAGE_MS, SCRIPT_MS, SHARE, CONSOLES = 300, 10, 0.02, 10
_LIVE_JS = (ROOT / "fairqueue/_console/static/live.js").read_text()
EVERY_S = int(re.search(r"EVERY_MS = (\d+)", _LIVE_JS)[1]) / 1000
_SCRIPTS = (b"FCALL", b"EVALSHA")
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))
# What these look for is not there, so they search for as long as they may.
NO_MATCH = {"tenants?q=nobody": 200, "tasks?name=nothing": 200, "find?q=nothing": 404}


def pages_of(crowd):
    """Each page's URL, by its title."""
    urls = [
        *("", "queues", *(f"queue?name={QUEUE}&range={span}" for span in ("10m", "1h", "24h"))),
        *("tenants", "tenants?list=all", "tenants?list=overridden", "tenants?q=tenant77"),
        *(f"tenant?id={name}" for name in ("long", "team", "hooks", "orders", "tenant77")),
        f"members?tenant=team&queue={QUEUE}",
        f"members?tenant=team&queue={QUEUE}&q=nobody",
        *("tasks", *(f"tasks?state={state}" for state in ("queued", "held", "scheduled"))),
        *(f"tasks?tenant={name}" for name in ("long", "team", "hooks", "orders", "tenant77")),
        *("dead", "dead?tenant=tenant77", *NO_MATCH),
        *("resources", "resource?name=host", "resource?name=host&key=slow"),
        *("workers", "policy", "changes"),
    ]
    pages = {f"/{url}": url for url in urls}
    pages |= {f"/task ({kind})": f"task?id={one}" for kind, one in crowd.ids.items()}
    assert {url.partition("?")[0] for url in pages.values()} >= PAGES.keys(), "a page is left out"
    return pages


def get(site, url, headers=None):
    try:
        response = _OPENER.open(urllib.request.Request(site + url, headers=headers or {}), None, 60)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        assert response.status == NO_MATCH.get(url, 200), f"/{url} gave {response.status}"
        return response.read().decode()


def timed_ms(call):
    began_at = time.perf_counter()
    call()
    return (time.perf_counter() - began_at) * 1000


def page_ms(crowd, url):
    """From a server that has just started, and so has no earlier reading to share."""
    with serving(crowd.fq, allow_changes=True) as site:
        return timed_ms(functools.partial(get, site, url))


def find_ms(crowd, task_id):
    def find():
        assert crowd.fq.find(task_id), f"task {task_id} is gone"

    return timed_ms(find)


def _script_of(words):
    """SLOWLOG keeps only a command's first 31 words, and the name is among the last."""
    return "(long call)" if words[-1].endswith(b"more arguments)") else words[-3].decode()


def longest_script(store):
    """Its milliseconds and its name, since the last look."""
    rows = store.execute_command("SLOWLOG", "GET", 100_000)
    store.slowlog_reset()
    calls = [(us / 1000, _script_of(words)) for _, _, us, words, *_ in rows if words[0] in _SCRIPTS]
    # The heartbeats are not the console's.
    return max((call for call in calls if call[1] != "sweep"), default=(0, ""))


def times(crowd, store, rounds):
    cases = {
        title: functools.partial(page_ms, crowd, url) for title, url in pages_of(crowd).items()
    } | {f"fq.find ({it})": functools.partial(find_ms, crowd, one) for it, one in crowd.ids.items()}
    print(f"\nMilliseconds to answer, and of the longest script: median and most of {rounds}")
    print(f"  {'':<36}{'answer':>8}{'most':>7}{'script':>9}{'most':>7}")
    slowest, longest = (0, ""), (0, "")
    for title, measure in cases.items():
        longest_script(store)
        answers, calls = zip(
            *((measure(), longest_script(store)) for _ in range(rounds)), strict=True
        )
        script_ms, (most_ms, name) = statistics.median(ms for ms, _ in calls), max(calls)
        print(
            f"  {title:<36}{statistics.median(answers):>8.0f}{max(answers):>7.0f}"
            f"{script_ms:>9.1f}{most_ms:>7.1f}  {name}",
            flush=True,
        )
        slowest, longest = max(slowest, (max(answers), title)), max(longest, (most_ms, title))
    print(f"  The slowest answer: {slowest[0]:.0f} ms, for {slowest[1]} (target {PAGE_MS})")
    print(f"  The longest script: {longest[0]:.1f} ms, for {longest[1]} (target {SCRIPT_MS})")


def poll(site, page, first_in_s, ends_at):
    """As `live.js` does: the page's own source, a fixed time after each answer."""
    source, count = re.search(r'data-source="([^"]*)"', page), 0
    time.sleep(first_in_s)
    while source and time.monotonic() < ends_at:
        get(site, html.unescape(source[1]).removeprefix("./"), {"X-Refresh": "1"})
        count += 1
        time.sleep(max(0, min(EVERY_S, ends_at - time.monotonic())))
    return count


def share_of_redis(crowd, store, urls, servers, seconds):
    """Redis's CPU as a share of one core, and how many refreshes there were."""
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(CONSOLES) as pool:
        sites = [stack.enter_context(serving(crowd.fq, allow_changes=True)) for _ in range(servers)]
        opened = [(sites[n % servers], get(sites[n % servers], url)) for n, url in enumerate(urls)]
        began_at, before_us = time.monotonic(), spent_us(store)[0]
        polls = [
            pool.submit(poll, site, page, n * EVERY_S / CONSOLES, began_at + seconds)
            for n, (site, page) in enumerate(opened)
        ]
        time.sleep(seconds)
        count = sum(one.result() for one in polls)
        return (spent_us(store)[0] - before_us) / 1e6 / (time.monotonic() - began_at), count


def load(crowd, store, seconds):
    mixed = ["", f"queue?name={QUEUE}", "tenants", "tenant?id=long", "tenant?id=team", "tasks"]
    mixed += ["tasks?tenant=long", f"task?id={crowd.ids['long']}", "dead", "resource?name=host"]
    searches = [f"{('tasks', 'dead')[n % 2]}?tenant=tenant{n}" for n in range(CONSOLES)]
    idle, _ = share_of_redis(crowd, store, [], 0, seconds / 2)
    print(
        f"\nRedis's CPU for {CONSOLES} open consoles, as a share of one core (target {SHARE:.0%}), "
        f"beyond the {idle:.1%} that it takes with none"
    )
    for title, urls, servers in (
        ("all on the overview", [""] * CONSOLES, 1),
        ("each on another page", mixed, 1),
        ("the same, each with a server of its own", mixed, CONSOLES),
        ("each on one tenant's tasks or dead tasks", searches, 1),
    ):
        share, count = share_of_redis(crowd, store, urls, servers, seconds)
        print(f"  {title:<44}{share - idle:>6.1%}  ({count} refreshes)", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=1_000_000)
    parser.add_argument("--tenants", type=int, default=100_000)
    parser.add_argument("--dead", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=3, help="for each page")
    parser.add_argument("--seconds", type=float, default=15, help="for each set of open consoles")
    options = parser.parse_args()
    if min(vars(options).values()) <= 0 or options.tasks < max(20_000, options.tenants * 10):
        parser.error("each must be above 0, and --tasks at least 20,000 and ten times --tenants")
    with real_server("--slowlog-log-slower-than", "100", "--slowlog-max-len", "100000") as server:
        store, crowd = redis.Redis.from_url(server.url), Crowd(server.url)
        store.set_response_callback("SLOWLOG", lambda reply: reply)
        fill_ms = timed_ms(lambda: crowd.fill(options.tasks, options.tenants, options.dead))
        with crowd.workers_alive():
            queue = (stats := crowd.fq.stats()).queues[QUEUE]
            print(
                f"Filled in {fill_ms / 1000:.0f} s: {queue.queued:,} queued, {queue.scheduled:,} "
                f"scheduled, {queue.running:,} running and {stats.dead:,} dead tasks, of "
                f"{queue.tenant_count:,} tenants",
                flush=True,
            )
            times(crowd, store, options.rounds)
            load(crowd, store, options.seconds)


if __name__ == "__main__":
    main()
