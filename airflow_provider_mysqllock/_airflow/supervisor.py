"""A task process's requests to its supervisor, through which it reads variables, connections and XComs."""

import asyncio
import time
from functools import cache
from typing import Any

from airflow_provider_mysqllock._core.process import interrupts

_ROOM_FOR_INTERRUPT = 0.05
"""Seconds. An interrupt that was put off is tried again more often than this."""


def is_supervised() -> bool:
    """Whether this process talks to a supervisor through a socket. Under ``dag.test()`` it only calls an object."""
    from airflow.sdk.execution_time import comms, task_runner

    # Airflow defines this variable only when it has a value. isinstance() would be true of a unit test's mock too.
    return issubclass(type(vars(task_runner).get("SUPERVISOR_COMMS")), comms.CommsDecoder)


@cache
def protect_requests() -> None:
    """From now on, an interrupt never comes between a request and its answer.

    Airflow does not match the two by id. After a request that was cut short, every later one would get the answer
    to the one before.
    """
    from airflow.sdk.execution_time import comms

    decoder: Any = comms.CommsDecoder
    whole_request = interrupts.shielded(decoder.send)

    def send(self: Any, msg: Any) -> Any:
        answer = whole_request(self, msg)
        # Work that makes one request after another is nearly always inside one, and would hardly ever be interrupted.
        if any(target.interrupt_due for target in interrupts.stopping()):
            time.sleep(_ROOM_FOR_INTERRUPT)
        return answer

    async def asend(self: Any, msg: Any) -> Any:
        # An interrupt ends the event loop, which cancels its coroutines wherever they wait. A thread finishes.
        return await asyncio.to_thread(whole_request, self, msg)

    decoder.send, decoder.asend = send, asend
