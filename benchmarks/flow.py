"""Flow control by key on real workers: a blocked host, order, debounce, and token limits."""

import argparse
import contextlib
import io
import random
import tempfile
import time
from collections import Counter

import redis
from celery import group

from benchmarks.rig import real_server, spread
from examples.llm_provider.provider import Provider, SlidingWindow, TokenBucket
from tests.support import flow_tasks
from tests.support.fleet import Fleet, most_at_once

BATCH = 1000
PERIOD_S, REQUESTS, TOKENS = 10, 200, 60_000
# The least and the most that an estimate is of the true amount.
ESTIMATES = {"off by up to half": (0.5, 1.5), "low by up to half": (0.5, 1)}
# The tenants' calls differ in size, so equal turns would not give them tokens by weight.
WEIGHTS, CALL_TOKENS = {"light": 1, "heavy": 3}, {"light": (200, 1400), "heavy": (100, 900)}


@contextlib.contextmanager
def empty_fleet(server):
    redis.Redis.from_url(server.url).flushall()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        yield stack.enter_context(Fleet(server.url, folder))
        with contextlib.redirect_stdout(io.StringIO()):  # It prints the workers' logs.
            stack.close()


def ms_to_start(fleet, host):
    published_at = time.time()
    fleet.tasks.visit.delay("acme", host)
    return (fleet.starts(1, key=host)[0]["at"] - published_at) * 1000


def blocked(server, options):
    print(f"\nFrom publish to start for a free host, behind {options.backlog:,} for a full one")
    for when in ("before", "after"):
        with empty_fleet(server) as fleet:
            policy = {"defaults": {"max_queued": "unlimited"}}
            visit = flow_tasks.setup(fleet, policy, backend=False).visit
            if when == "after":
                fleet.worker()
            for sent in range(0, options.backlog, BATCH):
                count = min(BATCH, options.backlog - sent)
                group(visit.s("acme", "full", "never") for _ in range(count)).delay()
            if when == "before":
                fleet.worker()
            first, *rest = (ms_to_start(fleet, f"free{number}") for number in range(21))
            assert len(fleet.starts(2, key="full")) == 2
        print(
            f"  backlog sent {when} the worker started: the first {first:.1f} ms, "
            f"the next {len(rest)} {spread(rest, 1)} ms",
            flush=True,
        )


def order(server, _options, keys=50, steps=100, kills=3, slots=8):
    print(f"\n{keys} keys of {steps} ordered tasks; {kills} of {kills + 1} workers are killed")
    with empty_fleet(server) as fleet:
        totals = flow_tasks.run_ordered(fleet, keys, steps, kills, slots).totals
        pushbacks = len(fleet.record("trouble", kind="pushback"))
        done = {(row["key"], row["number"]) for row in fleet.record("end")}
        print(
            f"  {len(done):,} done, through {totals.finished['retried']} retries, "
            f"{pushbacks} pushbacks and {totals.redelivered} redeliveries\n"
            f"  {flow_tasks.count_out_of_order(fleet)} out of order; at most "
            f"{most_at_once(flow_tasks.spans(fleet))} keys side by side, on "
            f"{(kills + 1) * slots} slots",
            flush=True,
        )


def debounce(server, _options, processes=4, calls=1000):
    print(f"\n{calls:,} debounced calls from {processes + 1} processes")
    with empty_fleet(server) as fleet:
        reindex = flow_tasks.setup(fleet, options={"reindex": {"debounce": "2s"}}).reindex
        fleet.workers(2)
        callers = flow_tasks.start_debounced_callers(
            fleet, "page", processes, calls // processes - 1
        )
        own = [reindex.delay("acme", "page", n) for n in [*range(processes - 1), "last"]]
        answers = [result.get(60) for result in own] + flow_tasks.answers_of(callers)
        fleet.drained()
        print(
            f"  runs: {len(fleet.starts())}; {answers.count('last'):,} of {len(answers):,} callers "
            "got the result of the last arguments",
            flush=True,
        )


def call_provider(server, meter, estimates, seconds):
    """The calls that the provider saw in `seconds`, after a first period that is left out."""
    limits = {"rate": f"{REQUESTS}/{PERIOD_S}s", "tokens": f"{TOKENS}/{PERIOD_S}s"}
    policy = {
        "resources": flow_tasks.RESOURCES | {"model": limits},
        "tenants": {tenant: {"weight": weight} for tenant, weight in WEIGHTS.items()},
    }
    provider = Provider({flow_tasks.SECRET: (REQUESTS, TOKENS)}, PERIOD_S, meter)
    with provider, empty_fleet(server) as fleet:
        complete, chance = flow_tasks.setup(fleet, policy, backend=False).complete, random.Random(0)
        for _ in range(round(REQUESTS * (seconds / PERIOD_S + 2))):
            for tenant, sizes in CALL_TOKENS.items():
                true = chance.randint(*sizes)
                complete.delay(tenant, provider.url, true * chance.uniform(*estimates), true)
        fleet.workers(2)
        begins_at = time.time() + PERIOD_S
        time.sleep(PERIOD_S + seconds)
    return [call for call in provider.calls if 0 <= call.at - begins_at < seconds]


def tokens(server, options):
    print(
        f"\nA provider of {REQUESTS} requests and {TOKENS:,} tokens in {PERIOD_S} s, "
        f"for {options.seconds:g} s; weights {WEIGHTS}"
    )
    print(f"  {'provider':<15}{'estimates':<20}{'calls':>6}{'used':>8}{'429s':>8}{'ratio':>7}")
    for meter in (TokenBucket, SlidingWindow):
        for name, estimates in ESTIMATES.items():
            calls, served = call_provider(server, meter, estimates, options.seconds), Counter()
            for call in calls:
                served[call.user] += call.tokens * call.is_served
            used = served.total() / (TOKENS * options.seconds / PERIOD_S)
            refused = sum(not call.is_served for call in calls) / len(calls)
            print(
                f"  {meter.__name__:<15}{name:<20}{len(calls):>6}{used:>8.1%}{refused:>8.1%}"
                f"{served['heavy'] / served['light']:>7.2f}",
                flush=True,
            )


def main():
    parts = {part.__name__: part for part in (blocked, order, debounce, tokens)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts, help="by default, all")
    parser.add_argument("--backlog", type=int, default=100_000, help="for the full host")
    parser.add_argument("--seconds", type=float, default=60, help="for each provider")
    options = parser.parse_args()
    with real_server() as server:
        for name in [options.part] if options.part else parts:
            parts[name](server, options)


if __name__ == "__main__":
    main()
