"""Plans on real workers: members' shares, and slots that are kept through a flood."""

import argparse
import time

from benchmarks.flow import empty_fleet
from benchmarks.rig import real_server, spread
from tests.support import member_runs
from tests.support.kept_runs import KEPT, POLICY, SLOTS, Flood, counted_slots
from tests.support.waiting import wait_for


def members(server, options):
    runs = {"three tenants": member_runs.TENANTS, "one tenant's members": member_runs.MEMBERS}
    for title, senders in runs.items():
        print(f"\nWorker time of {title}, on {member_runs.SLOTS} slots for {options.seconds:g} s")
        with empty_fleet(server) as fleet:
            shares = member_runs.run(fleet, senders, options.seconds)
        for name, sender in senders.items():
            share, least, most = shares[name]
            print(
                f"  {name:<24}tasks of {sender.seconds * 1000:>3.0f} ms{share:>9.2%}"
                f"{(share - 1 / len(senders)) * 100:>+8.2f} points from equal"
                f"; of the slots' time, {least:.1%} to {most:.1%}",
                flush=True,
            )


def kept(server, options):
    print(
        f"\n{SLOTS} slots, a headroom of 1 and 2 reserved for a plan. From publish to start, in ms:"
        f"\n  {'pool':<9}{'the flood is in':<17}{'it took':<9}{'the plan':<24}a newcomer"
    )
    others = [f"other{number}" for number in range(7)]
    for pool in ("prefork", "threads"):
        for where, queues in (("the same queue", ["celery"]), ("7 other queues", others)):
            with empty_fleet(server) as fleet:
                fleet.setup(POLICY, backend=False)
                fleet.worker("-P", pool, "-Q", ",".join({*queues, "celery"}), slots=SLOTS)
                flood = Flood(fleet, queues)
                flood.running(at_least=SLOTS - KEPT)
                plan, new = [], []
                for _ in range(options.rounds):
                    *of_plan, of_newcomer = (s * 1000 for s in flood.claim_kept_slots())
                    plan, new = plan + of_plan, [*new, of_newcomer]
                took = len(flood.running())
            print(
                f"  {pool:<9}{where:<17}{took:<9}{spread(plan, 1):<24}{spread(new, 1)}", flush=True
            )


def fleet_changes(server, _options, slots=4):
    print(f"\nA worker of {slots} slots joins those {SLOTS}, and goes. The lease is the default.")
    with empty_fleet(server) as fleet:
        fleet.setup({key: value for key, value in POLICY.items() if key != "lease"}, backend=False)
        fleet.worker(slots=SLOTS)
        flood = Flood(fleet)

        def report(event, count):
            began = time.monotonic()
            wait_for(lambda: counted_slots(fleet) == count)
            took_s = time.monotonic() - began
            if count == SLOTS:
                flood.end_running()
            flood.running(at_least=count - KEPT)
            slowest_ms = max(flood.claim_kept_slots()) * 1000
            print(
                f"  {event:<15}{count:>2} slots count after {took_s:.2f} s; the flood takes "
                f"{len(flood.running())}; the kept ones start within {slowest_ms:.0f} ms",
                flush=True,
            )

        for event in ("warm shutdown", "kill -9"):
            other = fleet.worker(slots=slots)
            report("ready", SLOTS + slots)
            other.kill() if event == "kill -9" else other.popen.terminate()
            report(event, SLOTS)


def main():
    parts = {"members": members, "kept": kept, "fleet": fleet_changes}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts, help="by default, all")
    parser.add_argument("--seconds", type=float, default=15, help="for each run of members")
    parser.add_argument("--rounds", type=int, default=20, help="of claims on the kept slots")
    options = parser.parse_args()
    with real_server() as server:
        for name in [options.part] if options.part else parts:
            parts[name](server, options)


if __name__ == "__main__":
    main()
