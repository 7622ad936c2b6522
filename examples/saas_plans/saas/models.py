from django.conf import settings
from django.core.exceptions import ValidationError
from django.db import models, transaction
from django.db.models.signals import post_save
from django.dispatch import receiver

from fairqueue import Policy, PolicyError
from saas.celery import fq


class Plan(models.Model):
    name = models.SlugField(unique=True)
    weight = models.PositiveIntegerField()
    pages_a_minute = models.PositiveIntegerField()
    pages_a_month = models.PositiveIntegerField()
    cents_a_page = models.PositiveIntegerField()
    # How long its work may wait before someone is told, such as "30s" or "never".
    alert_age = models.CharField(max_length=10)
    # The table under [plans] in fairqueue.toml whose reserved slots its accounts share, if any.
    policy_plan = models.SlugField(blank=True, choices=[("pro", "pro")])

    def save(self, **options):
        # `set_tenant` checks too, but only after the commit.
        self.full_clean()
        super().save(**options)

    def clean(self):
        try:
            Policy(defaults=self.limits())
        except PolicyError as error:
            raise ValidationError(str(error).replace("defaults.", "")) from None

    def limits(self):
        return {
            "weight": self.weight,
            "rate": f"{self.pages_a_minute}/min",
            "quota": f"{self.pages_a_month}/month",
            "alert_age": self.alert_age,
        }


class Account(models.Model):
    """A tenant. fairqueue knows it by its id, which outlasts a change of name."""

    name = models.CharField(max_length=100)
    plan = models.ForeignKey(Plan, models.PROTECT, related_name="accounts")


class Member(models.Model):
    user = models.OneToOneField(settings.AUTH_USER_MODEL, models.CASCADE)
    account = models.ForeignKey(Account, models.CASCADE)


def send_plan(account):
    plan = account.plan
    # `None` removes the override, so an account that leaves pro leaves its reserved slots.
    fq.set_tenant(account.id, plan=plan.policy_plan or None, **plan.limits())


def send_plans(accounts):
    """Returns how many it sent."""
    count = 0
    for account in accounts.select_related("plan").iterator():
        send_plan(account)
        count += 1
    return count


# After the commit, so that a change that is rolled back never reaches the fleet.
@receiver(post_save, sender=Account)
def on_account_saved(instance, **_):
    transaction.on_commit(lambda: send_plans(Account.objects.filter(id=instance.id)))


@receiver(post_save, sender=Plan)
def on_plan_saved(instance, **_):
    transaction.on_commit(lambda: send_plans(instance.accounts))
