"""``airflow mysqllock list`` and ``show``."""

import sys
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict, fields
from typing import Any

from airflow_provider_mysqllock._core.lock.names import LockName, parse_name
from airflow_provider_mysqllock._monitor.commands import FOR_PEOPLE, print_rows, printable
from airflow_provider_mysqllock._monitor.overview import connections, gather
from airflow_provider_mysqllock._monitor.overview.model import Lock, Overview, Party
from airflow_provider_mysqllock._values.holder import TaskIdentity, duration


def list_locks(args: Namespace) -> None:
    overview = _gather(args)
    print_rows(list(_rows(overview, args.output)), args.output)
    _finish(overview)


def show_lock(args: Namespace) -> None:
    try:
        name = parse_name(args.name)
    except ValueError as error:
        raise SystemExit(str(error)) from None
    overview = _gather(args, name)
    rows = list(_rows(overview, args.output))
    if rows or args.output not in FOR_PEOPLE:
        print_rows(rows, args.output)
    if args.output in FOR_PEOPLE:
        held = {(lock.conn_id, lock.team): lock.holders for lock in overview.locks}
        for server in (server for server in overview.servers if not server.error):
            holders = held.get((server.conn_id, server.team), [])
            state = "free" if not holders else "held" if len(holders) == 1 else f"shared by {len(holders)} holders"
            team = f" of team {server.team!r}" if server.team else ""
            print(printable(f"On connection {server.conn_id!r}{team}, lock {name} is {state}."))
            for holder in holders:
                print(printable(_how_to_end(holder)))
    _finish(overview)


def _gather(args: Namespace, name: LockName | None = None) -> Overview:
    conn_ids = connections.split(args.conn_id) if args.conn_id else connections.configured()
    if not conn_ids:
        raise SystemExit("There is no connection to look at. Set [mysqllock] conn_ids, or pass --conn-id.")
    return gather(conn_ids, name=name)


def _rows(overview: Overview, output: str) -> Iterator[dict[str, Any]]:
    for lock in overview.locks:
        for role, party in _roles(lock):
            seconds = None if party.since is None else max(0, round(overview.now - party.since))
            row = {"lock": lock.name, "conn_id": lock.conn_id, "role": role, "place": party.place}
            session = {"host": party.host, "user": party.user, "connection_id": party.connection_id}
            if output in FOR_PEOPLE:
                lasted = None if seconds is None else "at least " * party.at_least + duration(seconds)
                yield row | {"for": lasted, "task": party.task, "run_id": party.task and party.task.run_id} | session
            else:
                task = asdict(party.task) if party.task else dict.fromkeys(one.name for one in fields(TaskIdentity))
                advice = _how_to_end(party) if role == "holder" else None
                more = {"max_holders": lock.max_holders, "reason": party.reason, "log": party.url, "how_to_end": advice}
                yield row | {"seconds": seconds} | task | session | more


def _roles(lock: Lock) -> Iterator[tuple[str, Party]]:
    yield from (("holder", party) for party in lock.holders)
    yield from (("member", party) for party in lock.members)
    for party in lock.waiters:
        yield "deferred" if party.deferred else "rescheduled" if party.rescheduled else "waiter", party


def _how_to_end(holder: Party) -> str:
    kill = f"KILL {holder.connection_id}"
    if holder.task:
        where = f"at {holder.url}" if holder.url else "in the Airflow that runs it"
        return (
            f"To end the holder safely, mark {holder.task} of run {holder.task.run_id} as failed {where}: its work "
            "stops, and then the lock is released. If its worker is gone, the lock frees itself within one lease. "
            f"As a last resort run `{kill}` on the server, and kill no other connection: the task fails, and its "
            "second connection keeps the next holder out until the work has stopped."
        )
    return (
        f"To end the holder safely, stop the program that has MySQL connection {holder.connection_id}"
        f"{f' from {holder.host}' if holder.host else ''}. `{kill}` on the server frees the lock too, but that "
        "program's work may go on beside the next holder's."
    )


def _finish(overview: Overview) -> None:
    for conn_id in sorted({unlisted.conn_id for unlisted in overview.unlisted}):
        print(f"Tasks also lock on connection {conn_id!r}, which was not looked at.", file=sys.stderr)
    errors = [f"Connection {one.conn_id!r} could not be read: {one.error}" for one in overview.servers if one.error]
    if errors:
        raise SystemExit("\n".join(map(printable, errors)))
