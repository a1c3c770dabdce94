"""The rules, by subject. Importing a module adds its rules to `RULES`."""

from orchestrator.check.rules import blocking, governance, ownership, schedulers, state, structure, waiting  # noqa: F401
from orchestrator.check.rules.registry import RULES, Hit, Rule

__all__ = ["RULES", "Hit", "Rule"]
