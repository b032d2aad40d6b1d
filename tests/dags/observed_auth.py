"""An auth manager with permissions per DAG, which Airflow's simple one lacks."""

from airflow.api_fastapi.auth.managers.simple.simple_auth_manager import SimpleAuthManager


class SecretsForAdmins(SimpleAuthManager):
    def is_authorized_dag(self, *, user, details=None, **kwargs):
        if details and (details.id or "").startswith("secret_") and user.get_name() != "admin":
            return False
        return super().is_authorized_dag(user=user, details=details, **kwargs)
