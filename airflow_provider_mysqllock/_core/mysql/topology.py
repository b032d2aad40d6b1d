"""A named lock lives in one server. Refuse the set-ups where other lockers would reach another."""

import pymysql

from airflow_provider_mysqllock._core.mysql.connection import Connection, has_code

_ACCESS_DENIED = 1227


def is_on(value: object) -> bool:
    return str(value).upper() not in ("0", "OFF", "NONE", "")


def hazard(conn: Connection) -> str | None:
    """What the server is, if locks on it may not exclude: ``"a Galera node"``. It needs no grant."""
    settings = dict(
        conn.rows(
            "SHOW GLOBAL VARIABLES WHERE Variable_name IN ('read_only', 'innodb_read_only', 'wsrep_on',"
            " 'group_replication_group_name', 'group_replication_single_primary_mode', 'ndb_connectstring')"
        )
    )
    if is_on(settings.get("wsrep_on")):
        return "a Galera node, and a cluster does not share named locks"
    if settings.get("group_replication_group_name") and not is_on(settings["group_replication_single_primary_mode"]):
        return "a node of a multi-primary group, which does not share named locks"
    if "ndb_connectstring" in settings:  # The variable exists only while the NDB engine is on.
        return "an SQL node of an NDB Cluster, which does not share named locks"
    if is_on(settings.get("read_only")) or is_on(settings.get("innodb_read_only")):
        return "read-only, so most likely a replica, which does not share named locks with its primary"
    if _replicates(conn):
        return (
            "writable, and replicates from another server. If it is a replica, it does not share named locks with "
            'its primary. If it is your primary, and only takes some data from elsewhere, it needs "single_node"'
        )
    return None


def _replicates(conn: Connection) -> bool:
    if conn.mariadb:
        return any(is_on(value) for _, value in conn.rows("SHOW GLOBAL STATUS LIKE 'Slaves_running'"))
    try:
        # MySQL shows this only to an account with REPLICATION CLIENT. The first column is the I/O thread's state.
        return any(channel[0] for channel in conn.rows("SHOW REPLICA STATUS"))
    except pymysql.Error as error:
        # Before 8.0.22, MySQL cannot parse the statement.
        if not has_code(error, _ACCESS_DENIED, pymysql.constants.ER.PARSE_ERROR):
            raise
        return False
