# MySQL and Airflow with two schedulers, for trying the examples. The secrets here are public: never deploy it.
#
#   docker compose up --build --wait
#   docker compose exec api-server cat simple_auth_manager_passwords.json.generated
#
# Then log in at http://127.0.0.1:8080 as admin.
name: airflow-mysqllock

x-airflow: &airflow
  build: .
  environment:
    AIRFLOW__API__BASE_URL: http://127.0.0.1:8080
    AIRFLOW__API__SECRET_KEY: for-local-use-only
    AIRFLOW__API_AUTH__JWT_SECRET: for-local-use-only-for-local-use-only-for-local-use-only-for-local-use-only
    AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION: "false"
    AIRFLOW__CORE__EXECUTION_API_SERVER_URL: http://api-server:8080/execution/
    AIRFLOW__CORE__EXECUTOR: LocalExecutor
    AIRFLOW__CORE__FERNET_KEY: ""  # Otherwise each container would make up its own.
    AIRFLOW__CORE__LOAD_EXAMPLES: "false"
    AIRFLOW__CORE__PARALLELISM: "8"
    AIRFLOW__DATABASE__SQL_ALCHEMY_CONN: mysql+mysqldb://airflow:airflow@mysql/airflow
    AIRFLOW__MYSQLLOCK__CONN_IDS: mysql_default
    AIRFLOW_CONN_MYSQL_DEFAULT: mysql://app:app@mysql/app
  volumes:
    - ./dags_examples:/opt/airflow/dags:ro
    - logs:/opt/airflow/logs
  depends_on:
    migrate:
      condition: service_completed_successfully

x-healthcheck: &healthcheck
  interval: 20s
  timeout: 20s
  retries: 5
  start_period: 60s

x-scheduler: &scheduler
  <<: *airflow
  command: scheduler
  depends_on:
    api-server:
      condition: service_healthy
  healthcheck:
    <<: *healthcheck
    test: [CMD, airflow, jobs, check, --job-type, SchedulerJob, --local]

services:
  mysql:
    image: mysql:8.4
    environment:
      MYSQL_RANDOM_ROOT_PASSWORD: "yes"
    configs:
      - source: accounts
        target: /docker-entrypoint-initdb.d/accounts.sql
    volumes:
      - mysql:/var/lib/mysql
    ports:
      - 127.0.0.1:${MYSQL_PORT:-3307}:3306
    healthcheck:
      <<: *healthcheck
      # Over TCP: the server that the image runs while it initialises listens on its socket only.
      test: [CMD, mysqladmin, ping, --host=127.0.0.1, --silent]
      interval: 5s

  migrate:
    <<: *airflow
    command: db migrate
    depends_on:
      mysql:
        condition: service_healthy

  api-server:
    <<: *airflow
    command: api-server
    ports:
      - 127.0.0.1:8080:8080
    healthcheck:
      <<: *healthcheck
      test: [CMD, curl, --fail, --silent, "http://127.0.0.1:8080/api/v2/version"]

  scheduler-1: *scheduler

  scheduler-2: *scheduler

  dag-processor:
    <<: *airflow
    command: dag-processor
    healthcheck:
      <<: *healthcheck
      test: [CMD, airflow, jobs, check, --job-type, DagProcessorJob, --local]

  triggerer:
    <<: *airflow
    command: triggerer
    healthcheck:
      <<: *healthcheck
      test: [CMD, airflow, jobs, check, --job-type, TriggererJob, --local]

configs:
  accounts:
    content: |
      CREATE DATABASE airflow CHARACTER SET utf8mb4 COLLATE utf8mb4_unicode_ci;
      CREATE USER airflow IDENTIFIED BY 'airflow';
      GRANT ALL ON airflow.* TO airflow;
      CREATE DATABASE app;
      CREATE USER app IDENTIFIED BY 'app';
      GRANT ALL ON app.* TO app;

volumes:
  logs:
  mysql:
