"""What `celery -A` and `fairqueue -A` load in the process-level tests."""

import json
import os

from tests.support.tasks import build

_folder = os.environ["FAIRQUEUE_TEST_FOLDER"]
app, fq, tasks = build(_folder, json.loads(os.environ["FAIRQUEUE_TEST_SETTINGS"]))
