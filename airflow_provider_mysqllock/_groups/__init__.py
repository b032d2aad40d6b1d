"""How a task group keeps one lock: a hold task has it, a gate opens the group, and each member watches it."""
