from django.core.management import BaseCommand

from saas.models import Account, send_plans


class Command(BaseCommand):
    help = "Sends every account's plan to fairqueue: for a new Redis, or after a bulk update."

    def handle(self, **_):
        self.stdout.write(f"Accounts whose plan was sent: {send_plans(Account.objects)}")
