"""Who holds a lock, as people are told it."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class TaskIdentity:
    dag_id: str
    task_id: str
    run_id: str
    map_index: int
    try_number: int

    def __str__(self) -> str:
        return f"{self.dag_id}.{self.task_id}" + (f"[{self.map_index}]" if self.map_index >= 0 else "")


@dataclass(frozen=True)
class Holder:
    """A session that holds a lock. What the server hides is ``None``."""

    connection_id: int
    user: str | None = None
    host: str | None = None
    task: TaskIdentity | None = None
    held_seconds: int | None = field(default=None, compare=False)
    """For how long a locked task has had its lock."""
    idle_seconds: int | None = field(default=None, compare=False)
    """For how long the session has sent nothing, if that is a minute or more."""

    def __str__(self) -> str:
        if task := self.task:
            who, details = str(task), [f"run {task.run_id}", f"try {task.try_number}", f"{self.host}"]
        else:
            who, details = f"MySQL connection {self.connection_id}", [f"{self.user}@{self.host}"] if self.user else []
        if self.held_seconds is not None:
            details.append(f"for {duration(self.held_seconds)}")
        elif self.idle_seconds:
            details.append(f"idle for {duration(self.idle_seconds)}")
        return f"{who} ({', '.join(details)})" if details else who


def duration(seconds: float) -> str:
    minutes = int(seconds // 60)
    if minutes < 60:
        return f"{minutes} min" if minutes > 0 else f"{max(0, int(seconds))} s"
    return f"{minutes // 60} h {minutes % 60} min"
