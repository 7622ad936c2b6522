"""What `celery -A` and `fairqueue -A` load in the process-level tests."""

import json
import os

from tests.support.tasks import build

_folder = os.environ["FAIRQUEUE_TEST_FOLDER"]
_settings = json.loads(os.environ["FAIRQUEUE_TEST_SETTINGS"])
if "tracer" in _settings:
    from tests.support import tracers

    trace = tracers.start(_settings["tracer"], _folder)
app, fq, tasks = build(_folder, _settings)
