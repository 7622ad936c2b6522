import json
import os
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from celery import Celery

from fairqueue import FairQueue, Pushback, Use

PROVIDER_URL = f"http://127.0.0.1:{os.environ.get('STAND_IN_PORT', 8702)}"
# Stands in for your store of secrets. Only the ids reach Redis; None is your own key.
SECRETS = {None: "secret-of-ours", "globex-1": "secret-of-globex"}
redis_url = os.environ.get("REDIS_URL", "redis://localhost")
app = Celery("tasks", broker=redis_url, backend=redis_url)
fq = FairQueue(app, "fairqueue.toml")


def estimate(account: str, prompt: str, key_id: str | None = None) -> float:
    return len(prompt) / 4 + 200  # The prompt, and a guess at the answer.


@fq.task(tenant_from="account", resource=Use("llm", key_from="key_id", tokens=estimate))
def ask(account: str, prompt: str, key_id: str | None = None) -> str:
    headers = {"Authorization": f"Bearer {SECRETS[key_id]}"}
    request = Request(PROVIDER_URL, json.dumps({"prompt": prompt}).encode(), headers)
    try:
        with urlopen(request, timeout=60) as response:
            reply = json.load(response)
    except HTTPError as error:
        if error.code == 429:
            fq.current.settle(tokens=0)
            raise Pushback(error.headers["Retry-After"]) from None
        raise
    fq.current.settle(tokens=reply["tokens"])
    return reply["text"]
