"""``airflow mysqllock check``."""

import secrets
from argparse import Namespace
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field

import pymysql

from airflow_provider_mysqllock._core.lock import holders, survey
from airflow_provider_mysqllock._core.lock.names import parse_name
from airflow_provider_mysqllock._core.lock.sql import get_lock, release_lock
from airflow_provider_mysqllock._core.mysql import topology
from airflow_provider_mysqllock._core.mysql.connection import Connection
from airflow_provider_mysqllock._monitor.commands import print_rows, printable
from airflow_provider_mysqllock._monitor.overview import connections
from airflow_provider_mysqllock.errors import LockError

_SESSIONS = 4
"""For each connection: a balancer may send the first few to one server."""


@dataclass
class _Finding:
    conn_id: str
    version: str | None = None
    state: str | None = None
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
        sessions: dict[str, list[Connection]] = {}
        for finding in findings:
            try:
                sessions[finding.conn_id] = _examine(finding, stack, len(findings))
            except Exception as error:  # A secrets backend may raise anything.
                finding.problems.append(connections.explain(error))
        for finding in (finding for finding in findings if finding.conn_id in sessions):
            try:
                _try_exclusion(finding, sessions, required=named or [finding.conn_id])
            except (LockError, pymysql.Error) as error:
                finding.problems.append(f"The trial failed: {error}")
    print_rows([asdict(finding) for finding in findings], args.output)
    if problems := [printable(f"{one.conn_id}: {problem}") for one in findings for problem in one.problems]:
        raise SystemExit("\n".join(problems))


def _examine(finding: _Finding, stack: ExitStack, of: int) -> list[Connection]:
    endpoint = connections.endpoint(finding.conn_id)
    conns = [stack.enter_context(survey.connect(endpoint, connections.ANSWER_TIMEOUT)) for _ in range(_SESSIONS)]
    for conn in conns:  # They are idle while the other connections are tried, dead ones too.
        conn.rows(f"SET SESSION wait_timeout={60 * of}")
    conn = conns[0]
    (finding.version,) = conn.select("VERSION()")
    # Asked of the client: behind a proxy, the server knows only of the proxy's side.
    finding.tls = "yes" if conn.encrypted else "no"
    hazard = topology.hazard(conn)
    finding.state = hazard or "writable, and neither a replica nor a multi-primary node as far as this account sees"
    if hazard and not endpoint.single_node:
        finding.problems.append(f"Tasks will refuse this server: it is {hazard}.")
    finding.sees = _visible(conn, conns[1])
    return conns


def _visible(conn: Connection, holder: Connection) -> list[str]:
    """What one session of this account can learn about another."""
    name = parse_name(f"mysqllock-check-{secrets.token_hex(8)}")
    get_lock(holder, name, 0)
    (holder_id,) = holder.select("CONNECTION_ID()")
    has_attributes = False
    with suppress(pymysql.Error):
        has_attributes = bool(conn.rows("SELECT 1 FROM performance_schema.session_account_connect_attrs LIMIT 1"))
    seen = {
        "holder's user and host": holders.describe_holder(conn, holder_id).user,
        "holder's task": has_attributes,
        "all locks": name in (survey.listed_names(conn) or ()),
    }
    return [what for what, visible in seen.items() if visible]


def _try_exclusion(finding: _Finding, sessions: dict[str, list[Connection]], required: list[str]) -> None:
    """While we hold a fresh name every other session must be refused it, and get it once we let go."""
    name = parse_name(f"mysqllock-check-{secrets.token_hex(8)}")
    holder = sessions[finding.conn_id][0]

    def gets(conn: Connection) -> bool:
        if granted := get_lock(conn, name, 0):
            release_lock(conn, name)
        return granted

    others = {conn_id: [conn for conn in conns if conn is not holder] for conn_id, conns in sessions.items()}
    if not get_lock(holder, name, 0):
        raise LockError("a lock that no one else knows of was busy.")
    refused = [conn_id for conn_id, conns in others.items() if not any(map(gets, conns))]
    release_lock(holder, name)
    finding.excludes = [conn_id for conn_id in refused if all(map(gets, others[conn_id]))]
    for conn_id in required:
        if conn_id in sessions and conn_id not in finding.excludes:
            cause = "a balancer or a pooling proxy" if conn_id == finding.conn_id else "another server"
            finding.problems.append(
                f"Its locks do not exclude sessions of {conn_id!r}, which most likely reach {cause}."
            )
