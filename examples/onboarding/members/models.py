import uuid
import zoneinfo

from django.core.exceptions import ValidationError
from django.db import models


def validate_zone(name):
    if name not in zoneinfo.available_timezones():
        raise ValidationError("Give a time zone such as Europe/Berlin.")


class Member(models.Model):
    email = models.EmailField(unique=True)
    zone = models.CharField(max_length=64, validators=[validate_zone])
    subscribed = models.BooleanField(default=True)
    credits = models.IntegerField(default=0)
    token = models.UUIDField(default=uuid.uuid4, unique=True)

    def __str__(self):
        return self.email
