from django.contrib.auth.models import User
from django.core.management import BaseCommand

from saas.models import Account, Member, Plan

PLANS = {
    "free": {"weight": 1, "pages_a_minute": 50, "pages_a_month": 100, "cents_a_page": 0},
    "pro": {"weight": 4, "pages_a_minute": 1000, "pages_a_month": 20_000, "cents_a_page": 2},
}
SERVICE = {"free": {"alert_age": "never"}, "pro": {"alert_age": "1m", "policy_plan": "pro"}}
ACCOUNTS = [("Acme", "pro", ["ann", "bob"]), ("Hobby Club", "free", ["cat"])]


class Command(BaseCommand):
    help = "Makes two plans, two accounts and three users, whose password is 'demo'."

    def handle(self, **_):
        for name, limits in PLANS.items():
            Plan.objects.update_or_create(limits | SERVICE[name], name=name)
        for name, plan, usernames in ACCOUNTS:
            fields = {"plan": Plan.objects.get(name=plan)}
            account, _ = Account.objects.update_or_create(fields, name=name)
            for username in usernames:
                if not User.objects.filter(username=username).exists():
                    user = User.objects.create_user(username, password="demo")
                    Member.objects.create(user=user, account=account)
            logins = " or ".join(usernames)
            self.stdout.write(f"{name} is on {plan}. Log in as {logins}, with the password demo.")
