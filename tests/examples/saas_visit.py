"""What customers do in examples/saas_plans. Its `manage.py shell` runs this, beside a worker."""

import io
import time
from datetime import timedelta

import pytest
from django.conf import settings
from django.core.exceptions import ValidationError
from django.core.management import call_command
from django.db import transaction
from django.test import Client
from django.utils import timezone
from saas.celery import fq
from saas.models import Account, Plan
from saas.tasks import convert

from fairqueue._broker import admin


def log_in(name):
    client = Client(HTTP_HOST="localhost")
    assert client.post("/login", {"username": name, "password": "demo"}).url == "/"
    return client


def post(client, pages, document="a.pdf"):
    return client.post("/jobs", {"document": document, "pages": pages})


def manage(*words):
    call_command(*words, stdout=(output := io.StringIO()))
    return output.getvalue()


def export(*options):
    return manage("export_usage", *options).splitlines()[1:]


def check_that_a_bad_plan_is_not_saved():
    before = list(Plan.objects.values())
    for bad in ({"alert_age": "soon"}, {"weight": 0}, {"pages_a_month": 0}, {"policy_plan": "x"}):
        vars(plan := Plan.objects.get(name="free")).update(bad)
        with pytest.raises(ValidationError):
            plan.save()
    assert list(Plan.objects.values()) == before


def check_that_only_pro_accounts_have_the_reservation():
    for name, expected in (("pro", "pro"), ("free", None)):
        hobby.plan = Plan.objects.get(name=name)
        hobby.save()
        assert admin.read_override(fq._broker, str(hobby.id)).layer.plan == expected
        assert bool(expected) == (
            expected in fq._broker.policy()._queue("celery").reserved_for_plans
        )


def check_that_users_are_members():
    fq.set_tenant(acme.id, member_max_queued=1)
    admin.pause_tenant(fq._broker, str(acme.id), True)
    ann, bob = log_in("ann"), log_in("bob")
    replies = [post(ann, 5), post(ann, 5), post(bob, 7)]
    assert [reply.status_code for reply in replies] == [202, 429, 202]
    assert replies[1].json()["reason"] == "member_full"
    assert "19,988 of 20,000 pages" in bob.get("/").text


def check_a_refund():
    reply = post(cat, 10, "broken.pdf")
    assert reply.status_code == 202 and '"quota";q=100;' in reply["RateLimit-Policy"]
    while not fq.usage(hobby.id).failed:
        time.sleep(0.02)
    assert "100 of 100 pages" in cat.get("/").text


def check_refusals():
    assert '"quota";r=70;' in post(cat, 30)["RateLimit"]
    too_fast = post(cat, 50)
    assert (too_fast.status_code, too_fast["RateLimit-Policy"]) == (429, '"rate";q=50;w=60')
    assert int(too_fast["Retry-After"]) > 0 and too_fast["RateLimit"].startswith('"rate";r=')
    assert [post(cat, pages).status_code for pages in (51, 0, "x")] == [413, 400, 400]
    hobby.plan.pages_a_month = 35
    hobby.plan.save()
    spent = post(cat, 6)
    assert spent.status_code == 429 and spent["RateLimit"].startswith('"quota";r=5;')
    assert int(spent["Retry-After"]) > 0


def check_an_upgrade():
    hobby.plan = Plan.objects.get(name="pro")
    with transaction.atomic():
        hobby.save()
        transaction.set_rollback(True)
    assert fq.usage(hobby.id).quota.limit == 35
    hobby.save()
    assert post(cat, 6).status_code == 202
    fq.reset_tenant(hobby.id)
    assert manage("send_plans").endswith("sent: 2\n")
    assert "19,964 of 20,000 pages" in cat.get("/").text


# The real hasher is slow on purpose.
settings.PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
assert "Acme is on pro. Log in as ann or bob" in manage("seed")
acme, hobby = Account.objects.order_by("id")
now = timezone.now()
last_month = now.replace(day=1) - timedelta(days=1)
fq._broker.clock = last_month.timestamp
convert.apply_async((acme.id, 1, "old.pdf", 300), queue="unserved")
fq.refund(hobby.id, 5)
fq._broker.clock = None

assert Client(HTTP_HOST="localhost").get("/", follow=True).text.count("Log in") == 2
assert post(Client(HTTP_HOST="localhost"), 1).status_code == 302
cat = log_in("cat")
check_that_a_bad_plan_is_not_saved()
check_that_only_pro_accounts_have_the_reservation()
check_that_users_are_members()
check_a_refund()
check_refusals()
check_an_upgrade()
assert export() == [f"{last_month:%Y-%m},{row}" for row in ("1,pro,1,0,300,600", "2,pro,0,0,-5,0")]
assert export("--this-month") == [
    f"{now:%Y-%m},{row}" for row in ("1,pro,2,0,12,24", "2,pro,3,1,36,72")
]
