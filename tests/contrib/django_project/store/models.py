import uuid

from django.db import models


class Visible(models.Manager):
    def get_queryset(self):
        return super().get_queryset().exclude(status="hidden")


class Order(models.Model):
    status = models.CharField(max_length=20, default="new")
    objects = Visible()


class RushOrder(Order):
    class Meta:
        proxy = True


class Line(models.Model):
    text = models.CharField(max_length=80, unique=True)
    order = models.ForeignKey(Order, null=True, on_delete=models.CASCADE)


class Seat(models.Model):
    pk = models.CompositePrimaryKey("show", "number")
    show = models.UUIDField(default=uuid.uuid4)
    number = models.IntegerField()
