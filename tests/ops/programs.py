import os
import re
import shutil
import urllib.request

import pytest

from tests.support.fleet import ROOT
from tests.support.waiting import wait_for

OPS = ROOT / "ops"
_no_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def needs(program):
    if path := shutil.which(program):
        return path
    return (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {program} on the PATH")


def fetch(url):
    with _no_proxy.open(url, timeout=30) as response:
        return response.read().decode()


def metrics_url(exporter):
    return wait_for(lambda: re.search(r"http://\S+/metrics", exporter.log), 60)[0]
