"""``airflow mysqllock``. Every `airflow` command imports this, so the commands themselves load when they run."""

from airflow.cli.cli_config import ARG_OUTPUT, ARG_VERBOSE, ActionCommand, Arg, GroupCommand, lazy_load_command

_CONN_ID = Arg(("--conn-id",), help="Connections to look at, comma-separated (default: [mysqllock] conn_ids)")
_NAME = Arg(("name",), help="The lock's name")
_CONN_IDS = Arg(
    ("conn_ids",),
    nargs="*",
    metavar="CONN_ID",
    help="Connections that must exclude each other (default: each of [mysqllock] conn_ids, on its own)",
)


def _command(name: str, function: str, description: str, *args: Arg) -> ActionCommand:
    func = lazy_load_command(f"airflow_provider_mysqllock._cli.{function}")
    return ActionCommand(name=name, help=description, func=func, args=(*args, ARG_OUTPUT, ARG_VERBOSE))


def get_cli_commands() -> list[GroupCommand]:
    commands = (
        _command("list", "locks.list_locks", "List the locks, with their holders and waiters", _CONN_ID),
        _command("show", "locks.show_lock", "Show one lock, and how to end its holder safely", _NAME, _CONN_ID),
        _command("check", "check.check", "Prove by trial that locks on connections exclude each other", _CONN_IDS),
    )
    return [GroupCommand(name="mysqllock", help="Inspect MySQL named locks", subcommands=commands)]
