from receiver import Receiver
from tasks import deliver

PATHS = ["/orders", "/refunds", "/users"]

with Receiver() as steady, Receiver({("/orders", 1): 500, ("/users", 3): 429}) as shaky:
    hosts = {"steady": steady, "shaky": shaky}
    results = [
        deliver.delay("acme", host.url + path, {"id": number})
        for number in range(5)
        for host in hosts.values()
        for path in PATHS
    ]
    for result in results:
        result.get(timeout=60)

for name, host in hosts.items():
    print(f"{name}: at most {host.most_at_once} at once")
    for path in PATHS:
        print(f"  {path} got {host.received[path]}")
