from celery import shared_task

from shop.models import Order


# The tenant comes from the arguments, so it is right however late the task is published.
@shared_task(tenant_from="store")
def send_invoice(store: str, order_id: int) -> None:
    Order.objects.filter(store=store, id=order_id).update(is_invoiced=True)
