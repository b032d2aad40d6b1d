"""A parent's notice to the run that it has triggered."""

from holders import owner

from airflow_provider_mysqllock._core.lock import notices
from airflow_provider_mysqllock._core.lock.line import CROWDED
from airflow_provider_mysqllock.hooks import MySqlLockHook


def test_a_child_reads_its_parents_name_and_no_other_run_does(hook, conn_id, server):
    parent = "group 'Zürich\\' of DAG 'a', run 'manual__2026'"
    with MySqlLockHook(conn_id) as other:
        conn, id_ = hook._session().open_marker(), hook._session().marker_id
        notices.announce_child(conn, "dag", "run", parent)
        asking = other._session().open_marker()

        assert notices.parent_among(asking, [0, id_], "dag", "run") == parent
        assert notices.parent_among(asking, [id_], "dag", "another run") is None
    # These names are a stored format. The name's first letter, "g", has bit 0 set and bit 3 clear.
    stored = [
        f"mysqllock:child:a4ae52c76cd33064051d2ba2:{id_}",
        f"mysqllock:parent:{id_}:0",
        f"mysqllock:parent:{id_}:3",
    ]
    assert [owner(server, name) for name in stored] == [id_, id_, None]
    assert CROWDED == "mysqllock:crowded"
