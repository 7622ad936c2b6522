from django.db import models


class Order(models.Model):
    store = models.CharField(max_length=50)
    is_invoiced = models.BooleanField(default=False)
