from django.db import models


class Order(models.Model):
    note = models.CharField(max_length=20, default="new")
