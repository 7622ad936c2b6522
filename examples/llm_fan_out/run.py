import time

from tasks import fq, summarise

PAGES, TIMEOUT_S = range(16), 2

# The wrong way: every clock starts at once, so most of each timeout is spent in the queue.
results = [summarise.apply_async(("acme", page), deadline=TIMEOUT_S) for page in PAGES]
time.sleep(TIMEOUT_S)
ok = sum(result.successful() for result in results)
print(f"all at once: {ok} ok, {len(PAGES) - ok} timed out")

# Each item's clock starts when it has a worker and the model.
run = fq.fan_out((summarise.s("acme", page) for page in PAGES), width=4, timeout=TIMEOUT_S)
report = run.get(timeout="2m")
print(f"fq.fan_out: {report.ok} ok, {report.timed_out} timed out")
