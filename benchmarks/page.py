"""How long the Locks page's two requests take with 1,000 locks held, as Airflow's history grows.

The API server, its database, the sessions and their locks are real. The task instances are rows written here, since
a thousand running tasks would need a cluster. Pass a number for a longer history.
"""

import json
import resource
import statistics
import sys
import time
from contextlib import ExitStack

from airflow_provider_mysqllock._airflow.record import XCOM_KEY
from airflow_provider_mysqllock._core.lock.names import parse_name
from devstack import servers
from devstack.airflow import AirflowStack
from devstack.runs import checked

LOCKS = 1000
HISTORY = 100_000
REQUESTS = 9


def add_tasks(cursor, first: int, count: int, state: str, ago: str, record: str) -> None:
    """`state`, `ago` (seconds since it ran) and `record` are SQL over `n`, the task's number."""
    numbers = f"WITH RECURSIVE s(n) AS (SELECT {first} UNION ALL SELECT n+1 FROM s WHERE n<{first + count - 1})"
    uuid, dag, run = "LPAD(HEX(n),32,'0')", "CONCAT('dag_',n%50)", "CONCAT('run_',n)"
    at = f"UTC_TIMESTAMP(6)-INTERVAL ({ago}) SECOND"
    cursor.execute(
        "INSERT INTO task_instance (id,dag_id,run_id,task_id,try_number,pool,pool_slots,hostname,state,start_date,"
        f"end_date,last_heartbeat_at) {numbers} SELECT {uuid},{dag},{run},'work',1,'default_pool',1,'worker',{state},"
        f"{at},IF({state}='running',NULL,{at}),{at} FROM s"
    )
    if cursor.execute("SHOW TABLES LIKE 'xcom_v2'"):
        table, values = "xcom_v2 (id,task_instance_id", f"{uuid},{uuid}"
    else:  # Before Airflow 3.4.
        table, values = "xcom (dag_run_id,dag_id,run_id,task_id", f"n,{dag},{run},'work'"
    cursor.execute(
        f"INSERT INTO {table},`key`,timestamp,value) {numbers} SELECT {values},'{XCOM_KEY}',{at},"
        f"JSON_ARRAY(JSON_MERGE_PATCH(JSON_OBJECT('try_number',1,'conn_id','mysql_default','since',"
        f"UNIX_TIMESTAMP()-({ago}),'names',JSON_ARRAY(CONCAT('lock.',n%{LOCKS}))),{record})) FROM s"
    )


def hold_locks(server: servers.Server, cursor, stack: ExitStack) -> None:
    ids = []
    for n in range(LOCKS):
        session = stack.enter_context(server.connect(user="nogrants", unix_socket=server.socket))
        name = parse_name(f"lock.{n}")
        session.query(f"DO GET_LOCK({name.sql},0),GET_LOCK({name.marker_sql},0),GET_LOCK('mysqllock:tag:{n}',0)")
        ids.append(session.thread_id())
    cursor.execute("SET @ids=%s", [json.dumps(ids)])
    sessions = "JSON_ARRAY(JSON_EXTRACT(@ids,CONCAT('$[',n,']')))"
    record = f"JSON_OBJECT('state','holding','tag',CONCAT('mysqllock:tag:',n),'sessions',{sessions})"
    add_tasks(cursor, 0, LOCKS, "'running'", "0", record)


def add_history(cursor, count: int) -> None:
    """A task a second, each with a record. One in ten was skipped."""
    record = (
        "IF(n%10,JSON_OBJECT('state','holding','sessions',JSON_ARRAY(n)),"
        "JSON_OBJECT('state','skipped','holder',JSON_OBJECT('connection_id',n)))"
    )
    add_tasks(cursor, LOCKS, count, "IF(n%10,'success','skipped')", "n", record)
    cursor.execute("ANALYZE TABLE task_instance")


def timed(airflow: AirflowStack, path: str) -> tuple[dict, str]:
    """The answer, and the cells for the first request, the median and the slowest."""
    times = []
    for _ in range(1 + REQUESTS):
        start = time.perf_counter()
        answer = airflow.api.get(f"/mysqllock/api/{path}")
        times.append(1000 * (time.perf_counter() - start))
    first, *rest = times
    return checked(answer), f"{first:.0f} | {statistics.median(rest):.0f} | {max(rest):.0f}"


def measure(airflow: AirflowStack, history: int) -> None:
    data, times = timed(airflow, "locks")
    linked = sum(bool(lock["holder"]["url"]) for lock in data["locks"])
    assert linked == LOCKS, data["servers"]
    print(f"| {history:,} | {linked:,} locks and {len(data['skips'])} skips | {times} |", flush=True)
    data, times = timed(airflow, "history")
    assert data["total"] == LOCKS
    print(f"| {history:,} | The first {len(data['timelines'])} of {LOCKS:,} timelines | {times} |", flush=True)


def main(history: int = HISTORY) -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 8192), hard))
    options = [f"--max-connections={LOCKS + 100}", "--skip-log-bin", "--innodb-buffer-pool-size=512M"]
    with ExitStack() as stack:
        server = stack.enter_context(servers.mysql(options=options))
        connections = {"mysql_default": server.connection_json("nogrants")}
        airflow = stack.enter_context(AirflowStack(server, connections=connections, schedulers=0, triggerer=False))
        cursor = stack.enter_context(server.connect(database=airflow.database)).cursor()
        cursor.execute(f"SET foreign_key_checks=0,time_zone='+00:00',cte_max_recursion_depth={history + LOCKS}")
        hold_locks(server, cursor, stack)
        print("| Past tasks | Answer | First request (ms) | Median (ms) | Slowest (ms) |")
        print("|---:|---|---:|---:|---:|")
        measure(airflow, 0)
        add_history(cursor, history)
        measure(airflow, history)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
