from urllib.parse import urlsplit

from search import Search
from tasks import SEARCH_URL, reindex

results = {"handbook": [], "roadmap": []}

with Search(urlsplit(SEARCH_URL).port) as search:
    for revision in range(1, 51):
        for document, calls in results.items():
            calls.append(reindex.delay("acme", document, revision))

    for document, calls in results.items():
        answers = {result.get(timeout=60) for result in calls}
        indexed = [row["revision"] for row in search.indexed if row["document"] == document]
        print(f"{document}: {len(calls)} edits, indexed at {indexed}, callers got {answers}")
