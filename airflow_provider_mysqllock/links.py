"""Links that a locked task shows in the UI."""

from airflow.sdk import BaseOperatorLink

LOCK_LINKS: tuple[BaseOperatorLink, ...] = ()
