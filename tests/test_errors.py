"""Refusals cross processes, and turn into HTTP answers."""

import pickle
import time

import pytest

import fairqueue
from fairqueue import Pushback, RateLimited, Refused
from fairqueue._broker.refusals import Verdict

pytestmark = pytest.mark.short
KINDS = [
    ("rate", "RateLimited", 429),
    ("quota", "QuotaExceeded", 429),
    ("tenant_full", "QueueFull", 429),
    ("queue_full", "QueueFull", 503),
    ("queue_bytes", "QueueFull", 503),
    ("overloaded", "Overloaded", 503),
    ("broker_full", "Overloaded", 503),
    ("cost", "CostTooHigh", 413),
    ("message_size", "CostTooHigh", 413),
]


@pytest.mark.parametrize(("reason", "kind", "status"), KINDS)
def test_each_refusal_has_its_kind_and_status_and_pickles(reason, kind, status):
    error = Verdict(reason, "q", "acme", None if status == 413 else 2, 100, 7, 60).to_error()
    copy = pickle.loads(pickle.dumps(error))
    assert type(copy) is getattr(fairqueue, kind) and isinstance(copy, Refused)
    assert (str(copy), vars(copy)) == (str(error), vars(error))
    assert (copy.reason, copy.tenant, copy.http_status) == (reason, "acme", status)
    assert ("Retry-After" in copy.headers()) == (status != 413)


def test_headers_follow_the_ietf_draft():
    assert RateLimited(retry_after=1.2, limit=100, remaining=0.4, window=60).headers() == {
        "Retry-After": "2",
        "RateLimit-Policy": '"rate";q=100;w=60',
        "RateLimit": '"rate";r=0;t=2',
    }


def test_headers_hold_whole_numbers_for_a_short_window():
    headers = RateLimited(retry_after=0.01, limit=5, window=0.25).headers()
    assert (headers["Retry-After"], headers["RateLimit-Policy"]) == ("1", '"rate";q=20;w=1')


def test_retry_at_follows_from_the_wait():
    before = time.time()
    error = RateLimited(retry_after=90, exact_wait=60, limit=1, window=60)
    assert before + 59.999 <= error.retry_at.timestamp() <= time.time() + 60.001
    assert (error.headers()["Retry-After"], error.headers()["RateLimit"][-4:]) == ("90", "t=60")
    assert RateLimited(retry_after=1e20).retry_at.year == 9999
    assert RateLimited().retry_at is None


def test_a_bound_is_not_described_as_a_rate():
    assert list(Verdict("tenant_full", "q", "a", 1, 9, 0).to_error().headers()) == ["Retry-After"]


def test_pushback_pickles_and_checks_its_wait():
    assert pickle.loads(pickle.dumps(Pushback(retry_after=2))).retry_after == 2
    with pytest.raises(ValueError, match="0 or more seconds"):
        Pushback(retry_after=-1)
