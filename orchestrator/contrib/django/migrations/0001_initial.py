"""Records the model that carries the permissions. It changes no table."""

from django.db import migrations, models


class Migration(migrations.Migration):  # type: ignore[misc]
    initial = True

    operations = [
        migrations.CreateModel(
            name="Run",
            fields=[
                ("id", models.CharField(max_length=36, primary_key=True, serialize=False)),
            ],
            options={
                "permissions": (
                    ("operate_run", "Can pause, resume, skip, cancel, restart, wake and signal run"),
                    ("patch_run", "Can patch run"),
                    ("erase_run", "Can erase run"),
                ),
                "managed": False,
                "default_permissions": ("view",),
                "base_manager_name": "objects",
            },
        ),
    ]
