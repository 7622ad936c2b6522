import csv
from datetime import timedelta

from django.core.management import BaseCommand
from django.utils import timezone

from saas.celery import fq
from saas.models import Account


class Command(BaseCommand):
    help = "Prints last month's bill for each account, at its present plan's price, as CSV."

    def add_arguments(self, parser):
        parser.add_argument("--this-month", action="store_true", help="This month so far.")

    def handle(self, this_month, **_):
        # The default `keep_usage`, 62 days, always covers the whole of last month.
        today = timezone.now().date()
        last = today if this_month else today.replace(day=1) - timedelta(days=1)
        # No column holds a customer's own text, which a spreadsheet could run as a formula.
        rows = csv.writer(self.stdout, lineterminator="\n")
        rows.writerow(["month", "account_id", "plan", "jobs", "failed", "pages", "cents"])
        for account in Account.objects.select_related("plan").order_by("id").iterator():
            used = fq.usage(account.id, since=last.replace(day=1), until=last)
            plan, pages = account.plan, round(used.cost)
            # `fq.refund` can give back more than the month used.
            figures = [used.tasks, used.failed, pages, max(0, pages) * plan.cents_a_page]
            rows.writerow([f"{last:%Y-%m}", account.id, plan.name, *figures])
