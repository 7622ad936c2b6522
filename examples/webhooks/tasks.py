import json
import os
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

from celery import Celery

from fairqueue import FairQueue, Pushback, Use

redis_url = os.environ.get("REDIS_URL", "redis://localhost")
app = Celery("tasks", broker=redis_url, backend=redis_url)
fq = FairQueue(app, {"resources": {"host": {"limit": 2}}})


@fq.task(
    tenant_from="account",
    ordered_by="url",
    resource=Use("host", key_from=lambda account, url, event: urlsplit(url).netloc),
    acks_late=True,
    autoretry_for=(OSError,),
    retry_backoff=True,
    max_retries=8,
)
def deliver(account: str, url: str, event: dict) -> None:
    request = Request(url, json.dumps(event).encode(), {"Content-Type": "application/json"})
    try:
        urlopen(request, timeout=10).close()
    except HTTPError as error:
        if error.code == 429:
            raise Pushback(error.headers["Retry-After"]) from None
        raise
