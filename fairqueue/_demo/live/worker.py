"""The app as the service's workers load it."""

import os

from fairqueue._demo.live.app import build

app = build(os.environ["FAIRQUEUE_DEMO_BROKER"])._app
