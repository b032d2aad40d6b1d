"""``airflow mysqllock``. Every `airflow` command imports this, so the commands themselves load when they run."""

from argparse import Namespace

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
    def run(parsed: Namespace) -> None:
        from airflow.utils.cli import suppress_logs_and_warning
        from airflow.utils.providers_configuration_loader import providers_configuration_loaded

        # Around the import too: Airflow 3.2's models log to standard output as they load, which would spoil JSON.
        command = lazy_load_command(f"airflow_provider_mysqllock._monitor.commands.{function}")
        suppress_logs_and_warning(providers_configuration_loaded(command))(parsed)

    return ActionCommand(name=name, help=description, func=run, args=(*args, ARG_OUTPUT, ARG_VERBOSE))


def get_cli_commands() -> list[GroupCommand]:
    commands = (
        _command("list", "locks.list_locks", "List the locks, with their holders and waiters", _CONN_ID),
        _command("show", "locks.show_lock", "Show one lock, and how to end its holders safely", _NAME, _CONN_ID),
        _command("check", "check.check", "Prove by trial that locks on connections exclude each other", _CONN_IDS),
    )
    return [GroupCommand(name="mysqllock", help="Inspect MySQL named locks", subcommands=commands)]
