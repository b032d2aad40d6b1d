"""Start a sentinel and give it orders. ``sentinel_main`` is the other end."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from airflow_provider_mysqllock._core.process import forks, tagging

# The sentinel ignores the signals that a service manager sends to every process.
_SHELL = "trap '' TERM INT HUP; "
_AS_ORPHAN = f'{_SHELL}"$@" >/dev/null & echo $!'
_AS_CHILD = f'{_SHELL}exec "$@" >/dev/null'
_BOOT = f"import sys; sys.path.append(sys.argv[1]); from {__package__}.sentinel_main import main; main()"
_IMPORT_ROOT = str(Path(__file__).parents[3])
_NOT_AN_INIT = ("python", "airflow", "celery", "[celery", "pytest", "sleep", "tail", "cat\n")


def _orphans_are_reaped() -> bool:
    """False in a container whose first process is a program that waits only for its own children."""
    try:
        return os.getpid() != 1 and not Path("/proc/1/comm").read_text().startswith(_NOT_AN_INIT)
    except OSError:
        return True


class Sentinel:
    """A process that keeps some sockets open until the work has stopped, and kills the work if need be.

    It is an orphan where it can be, because ``os.wait()`` in the work would wait for a child. Where an orphan would
    stay a zombie, it is our child.

    :param plan: the other arguments of ``sentinel_main.Watch``.
    """

    def __init__(self, main: int, marker: int, **plan: float) -> None:
        theirs, ours = os.pipe()
        self.pipe = open(ours, "wb", buffering=0)  # noqa: SIM115
        self._child: subprocess.Popen[bytes] | None = None
        forks.on_fork(self, Sentinel._disown)
        # gevent starts a program with a real fork, in which we let go of the sockets themselves.
        self._copies = copies = {socket: os.dup(socket) for socket in (main, marker)}
        plan.update(main=copies[main], marker=copies[marker], orders=theirs, holder=os.getpid())
        arguments = [f"{key}={value}" for key, value in plan.items()]
        as_orphan = _orphans_are_reaped()
        try:
            shell = subprocess.Popen(
                [
                    *("/bin/sh", "-c", _AS_ORPHAN if as_orphan else _AS_CHILD, "sh"),
                    *(sys.executable, "-ISc", _BOOT, _IMPORT_ROOT, *arguments),
                ],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                pass_fds=[theirs, *copies.values()],
                start_new_session=True,
                env={key: os.environ[key] for key in ("LD_LIBRARY_PATH",) if key in os.environ},
            )
        finally:
            for descriptor in (theirs, *copies.values()):
                os.close(descriptor)
        if as_orphan:
            self.pid = int(shell.communicate()[0])
        else:
            assert shell.stdout
            with shell.stdout:
                shell.stdout.read()  # It ends once the shell ignores those signals.
            self._child, self.pid = shell, shell.pid
        tagging.exempt(self.pid)

    def order(self, deadline: float, tag: int, reason: str, unanswered: tuple[int, float] | None = None) -> None:
        """Kill the holder and its work at the deadline (monotonic; 0 for never), unless a later order comes.

        :param unanswered: a socket that owes an answer, and an earlier deadline that lasts until it is readable.
        """
        socket, answer_by = (self._copies[unanswered[0]], unanswered[1]) if unanswered else (-1, 0)
        # The lease watches the pipe, and reports a sentinel that has died.
        with suppress(BrokenPipeError, ValueError):
            self.pipe.write(f"{deadline} {tag} {socket} {answer_by} {' '.join(reason[:900].split())}\n".encode())

    def dismiss(self) -> None:
        """End the sentinel. The work must have stopped."""
        self.pipe.close()
        if self._child:
            self._child.kill()
            self._child.wait()

    def _disown(self) -> None:
        self._child = None
        self.pipe.close()
