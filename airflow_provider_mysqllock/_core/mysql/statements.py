"""What the text of a statement says about its effect on a transaction. The server's answer adds to it."""

import re
from enum import IntEnum

_START = rb"(?:\s|\(|/\*.*?\*/|(?:--|#)[^\n]*\n)*+"
_READ = re.compile(_START + rb"(?:SELECT|WITH|SHOW|DESC|EXPLAIN|SET|DO|USE)", re.I | re.S)
_DDL = re.compile(_START + rb"(?:ALTER|CREATE|DROP|RENAME|TRUNCATE)\b(?![\s\w]{0,20}\bTEMPORARY\b)", re.I | re.S)
_ROLLBACK = re.compile(_START + rb"ROLLBACK\b", re.I | re.S)
_LOCKING = re.compile(rb"\bFOR\s+(?:UPDATE|SHARE)\b|\bLOCK\s+IN\s+SHARE\b", re.I)


class Stake(IntEnum):
    """What would be lost if a transaction were rolled back."""

    NOTHING = 0
    SNAPSHOT = 1
    ROW_LOCKS = 2
    WRITES = 3


def stake_of(sql: bytes) -> Stake:
    """Any statement that is not known to be a read counts as a write."""
    if not _READ.match(sql):
        return Stake.WRITES
    return Stake.ROW_LOCKS if _LOCKING.search(sql) else Stake.SNAPSHOT


def commits_first(sql: bytes) -> bool:
    """Whether the server commits before it runs the statement, even if the statement then fails."""
    return bool(_DDL.match(sql))


def rolls_back(sql: bytes) -> bool:
    return bool(_ROLLBACK.match(sql))
