from django.contrib import admin
from django.urls import include, path

from orchestrator.web.django import console_urls

urlpatterns = [
    path("flows/", console_urls()),
    path("admin/", admin.site.urls),
    path("", include("members.views")),
]
