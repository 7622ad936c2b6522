from django.db import transaction
from django.http import JsonResponse
from django.urls import path

from shop.models import Order
from shop.tasks import send_invoice


def orders(request, store):
    if request.method != "POST":
        found = Order.objects.filter(store=store).values("id", "is_invoiced")
        return JsonResponse({"orders": list(found)})
    with transaction.atomic():
        order = Order.objects.create(store=store)
        send_invoice.delay_on_commit(store, order.id)
    return JsonResponse({"id": order.id}, status=201)


urlpatterns = [path("stores/<slug:store>/orders", orders)]
