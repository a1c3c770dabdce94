from django.contrib import admin

from members.models import Member
from orchestrator.contrib.django.admin import RunInline


@admin.register(Member)
class MemberAdmin(admin.ModelAdmin):
    list_display = ["email", "subscribed", "credits"]
    inlines = [RunInline]
