"""Compete for a lock as another program would, and tell whether its holders took turns."""

from contextlib import contextmanager
from itertools import pairwise


@contextmanager
def held(server, *names):
    """Hold the names for a `with` block, and yield a cursor of the session that has them."""
    with server.connect() as connection, connection.cursor() as cursor:
        for name in names:
            assert cursor.execute("SELECT 1 FROM DUAL WHERE GET_LOCK(%s, 60)", [name])
        yield cursor
        cursor.execute("DO RELEASE_ALL_LOCKS()")


def overlaps(spans):
    """The pairs of (start, end) that follow each other and overlap."""
    return [(first, second) for first, second in pairwise(sorted(spans)) if second[0] < first[1]]
