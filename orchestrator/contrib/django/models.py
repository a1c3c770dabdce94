"""The model that gives runs their permissions and their place in the admin. It has no table."""

from __future__ import annotations

from typing import Any

from django.db import models


class _NoRows(models.Manager):  # type: ignore[misc]
    """Commands such as `dumpdata` query every model, managed or not."""

    def get_queryset(self) -> Any:
        return super().get_queryset().none()


class Run(models.Model):  # type: ignore[misc]
    """Read runs with `flows.get` and `flows.runs`. The ORM finds none."""

    id = models.CharField(primary_key=True, max_length=36)
    objects = _NoRows()

    class Meta:
        managed = False
        base_manager_name = "objects"
        default_permissions = ("view",)
        permissions = (
            ("operate_run", "Can pause, resume, skip, cancel, restart, wake and signal run"),
            ("patch_run", "Can patch run"),
            ("erase_run", "Can erase run"),
        )

    def __str__(self) -> str:
        return f"Run {self.id}"
