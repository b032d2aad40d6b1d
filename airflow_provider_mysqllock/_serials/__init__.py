"""The parts of ``SerialNumbers``."""


class SerialNumberError(Exception):
    """No number was issued and nothing was written: the table is unfit, or the series stayed busy."""
