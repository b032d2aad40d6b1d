"""``airflow mysqllock check``."""

from argparse import Namespace
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field

import pymysql

from airflow_provider_mysqllock._core.lock import survey, trial
from airflow_provider_mysqllock._core.mysql import topology
from airflow_provider_mysqllock._core.mysql.age import age
from airflow_provider_mysqllock._core.mysql.connection import Connection
from airflow_provider_mysqllock._monitor.commands import print_rows, printable
from airflow_provider_mysqllock._monitor.overview import connections
from airflow_provider_mysqllock._values.holder import duration
from airflow_provider_mysqllock.errors import LockError
from airflow_provider_mysqllock.hooks import configured_failover_delay

_TRIES = 4
"""How many times to connect for each connection id. A balancer may send the first few to one server."""


@dataclass
class _Finding:
    conn_id: str
    version: str | None = None
    state: str | None = None
    failover: str | None = None
    tls: str | None = None
    sees: list[str] = field(default_factory=list)
    excludes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def check(args: Namespace) -> None:
    named = connections.split(",".join(args.conn_ids))
    findings = [_Finding(conn_id) for conn_id in named or connections.configured()]
    if not findings:
        raise SystemExit("There is no connection to check. Set [mysqllock] conn_ids, or name one.")
    with ExitStack() as stack:
        opened: dict[str, list[Connection]] = {}
        for finding in findings:
            try:
                opened[finding.conn_id] = _examine(finding, stack, len(findings))
            except Exception as error:  # A secrets backend may raise anything.
                finding.problems.append(connections.explain(error))
        for finding in (finding for finding in findings if finding.conn_id in opened):
            try:
                _try_exclusion(finding, opened, required=named or [finding.conn_id])
            except (LockError, pymysql.Error) as error:
                finding.problems.append(f"The trial failed: {error}")
    print_rows([asdict(finding) for finding in findings], args.output)
    if problems := [printable(f"{one.conn_id}: {problem}") for one in findings for problem in one.problems]:
        raise SystemExit("\n".join(problems))


def _examine(finding: _Finding, stack: ExitStack, of: int) -> list[Connection]:
    endpoint = connections.sources(finding.conn_id)[0].endpoint
    conns = [stack.enter_context(survey.connect(endpoint, connections.ANSWER_TIMEOUT)) for _ in range(_TRIES)]
    for conn in conns:  # They are idle while the other connections are tried, dead ones too.
        conn.rows(f"SET SESSION wait_timeout={60 * of}")
    conn = conns[0]
    (finding.version,) = conn.select("VERSION()")
    # The client is asked, because behind a proxy the server knows only of the proxy's side.
    finding.tls = "yes" if conn.encrypted else "no"
    hazard = topology.hazard(conn)
    finding.state = hazard or "writable, and neither a replica nor a multi-primary node as far as this account sees"
    if hazard and not endpoint.single_node:
        finding.problems.append(f"Tasks will refuse this server: it is {hazard}.")
    finding.failover = _failover(conn)
    finding.sees = trial.visible(conn, conns[1])
    return conns


def _failover(conn: Connection) -> str:
    """What the server tells of a take-over, and what tasks make of it."""
    server, delay = age(conn), configured_failover_delay()
    said = f"It {server.event} {duration(server.seconds)} ago."
    if not delay:
        return f"{said} [mysqllock] failover_delay is 0, so work may overlap after a restart or a failover."
    if server.knows_promotion:
        return f"{said} No work starts for {delay:g} s after it starts or becomes writable."
    return (
        f"{said} No work starts for {delay:g} s after it starts. It does not tell when it became writable, so after "
        "a replica is promoted, work can start while the old holder's is still stopping."
    )


def _try_exclusion(finding: _Finding, opened: dict[str, list[Connection]], required: list[str]) -> None:
    finding.excludes = trial.excluded(opened[finding.conn_id][0], opened)
    for conn_id in required:
        if conn_id in opened and conn_id not in finding.excludes:
            cause = "a balancer or a pooling proxy" if conn_id == finding.conn_id else "another server"
            finding.problems.append(
                f"Its locks do not exclude sessions of {conn_id!r}, which most likely reach {cause}."
            )
