"""What a group's holder tells others: its child runs, and the holders that its members wait for."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from holders import owner

from airflow_provider_mysqllock._core.lock import notices
from airflow_provider_mysqllock._core.lock.line import CROWDED
from airflow_provider_mysqllock._core.lock.members import Members
from airflow_provider_mysqllock._core.lock.names import parse_name
from airflow_provider_mysqllock.hooks import MySqlLockHook, claims_of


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


@pytest.mark.parametrize(
    ("holds", "wants", "cycle"),
    [
        ((1, 1), (1, 1), True),
        ((1, 1, 1), (1, 1, 1), True),
        ((None, 1), (None, 1), True),  # A reader's member wants to read, and a writer's member to write.
        ((2, 2), (2, 2), False),
        ((1, 1, 1), (1, 1), False),
    ],
)
def test_the_server_shows_a_cycle_of_holders_whose_members_wait(conn_id, server, lock_name, holds, wants, cycle):
    """Each holder's member wants the next holder's name. The numbers are `max_holders`."""
    names = [parse_name(f"{lock_name}.{n}") for n in range(len(holds))]

    def look(n):
        return any(groups[n].wait_closes_a_cycle(names[(n + 1) % len(names)], wants[n], 0.3) for _ in range(5))

    with ExitStack() as stack, ThreadPoolExecutor(len(wants)) as pool:
        hooks = [stack.enter_context(MySqlLockHook(conn_id)) for _ in holds]
        groups = [
            Members(hook._session(), claims_of(stack.enter_context(hook.lock(name.text, max_holders=count))))
            for hook, name, count in zip(hooks, names, holds, strict=True)
        ]
        for n in range(len(wants)):
            groups[n].wait_closes_a_cycle(names[n], 1, 0)  # Each takes the lock that stands for it.
        assert any(list(pool.map(look, range(len(wants))))) == cycle
        id_ = hooks[0]._session().main_id
        assert owner(server, f"mysqllock:waits:{id_}") == id_  # This name is a stored format.
