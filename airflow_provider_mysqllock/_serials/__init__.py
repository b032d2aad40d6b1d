"""The parts of ``SerialNumbers``.

A *series* is the numbers that have the same text around their digits, in the same scope. Texts that the column's
collation takes for equal are *spellings* of one series. A row's *place* is its index among the rows of a call. A
*try* is one run of the caller's task, and an *attempt* is one transaction within a call.
"""


class SerialNumberError(Exception):
    """No number was issued and nothing was written: the table is unfit, or the series stayed busy."""
