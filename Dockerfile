FROM apache/airflow:3.4.1-python3.14

COPY --chown=airflow:root pyproject.toml README.md /tmp/provider/
COPY --chown=airflow:root airflow_provider_mysqllock /tmp/provider/airflow_provider_mysqllock
# Naming Airflow's version stops pip from replacing it.
RUN pip install --no-cache-dir "apache-airflow==${AIRFLOW_VERSION}" /tmp/provider
