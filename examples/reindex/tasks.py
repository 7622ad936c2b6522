import json
import os
from urllib.request import urlopen

from celery import Celery

from fairqueue import FairQueue

SEARCH_URL = f"http://127.0.0.1:{os.environ.get('STAND_IN_PORT', 8701)}"
redis_url = os.environ.get("REDIS_URL", "redis://localhost")
app = Celery("tasks", broker=redis_url, backend=redis_url)
fq = FairQueue(app)


@fq.task(tenant_from="account", unique_by="document", debounce="2s", max_debounce="1m")
def reindex(account: str, document: str, revision: int) -> int:
    body = json.dumps({"document": document, "revision": revision}).encode()
    urlopen(SEARCH_URL, body, timeout=10).close()
    return revision
