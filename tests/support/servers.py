import os
import shutil

_ASKED = os.environ.get("FAIRQUEUE_TEST_SERVER", "redis-server")
# The server program that tests run, or None for the embedded broker.
PROGRAM = None if _ASKED == "embedded" else shutil.which(_ASKED)
