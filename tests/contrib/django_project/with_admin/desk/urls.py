from django.contrib import admin
from django.urls import path

from desk.models import Order
from orchestrator.contrib.django.admin import RunAdmin, RunInline
from orchestrator.contrib.django.models import Run
from orchestrator.web.django import console_urls


class TenantRunAdmin(RunAdmin):
    def is_visible(self, request, run):
        return run.context.get("tenant") == request.user.username


tenants = admin.AdminSite(name="tenants")
tenants.register(Run, TenantRunAdmin)
for site in (admin.site, tenants):
    site.register(Order, inlines=[RunInline])

urlpatterns = [
    path("tenant-flows/", console_urls(tenants)),
    path("ops/<slug:region>/flows/", console_urls()),
    path("admin/", admin.site.urls),
    path("tenants/", tenants.urls),
]
