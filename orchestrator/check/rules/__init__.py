"""The rules, by subject. Importing a module adds its rules to `RULES`."""

from orchestrator.check.rules import (  # noqa: F401
    blocking,
    governance,
    handlers,
    ownership,
    schedulers,
    state,
    structure,
    undoing,
    waiting,
)
from orchestrator.check.rules.registry import RULES, Hit, Rule

__all__ = ["RULES", "Hit", "Rule"]
