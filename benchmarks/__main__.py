"""Print the hardware and the versions, then each benchmark's tables, as Markdown."""

import argparse
import os
import pkgutil
import platform
import re
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

import psutil

from benchmarks._measure import QUICK_VARIABLE, print_table
from devstack import ROOT, servers

NAMES = [module.name for module in pkgutil.iter_modules([str(ROOT / "benchmarks")]) if module.name[0] != "_"]
PACKAGES = ("airflow-provider-mysqllock", "apache-airflow", "PyMySQL")
PEERS = ("tooz", "PyMySQLLock", "sqlalchemy-dlock", "django-mysql", "django-sequences")


def server_version(server: servers.Server) -> str:
    return re.findall(r"Ver ([\d.]+)", subprocess.check_output([server._program, "--version"], text=True))[0]


def print_machine() -> None:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores, memory = len(os.sched_getaffinity(0)), psutil.virtual_memory().total / 2**30
    rows = [
        ["Hardware", f"{model[1] if model else platform.machine()}, {cores} cores, {memory:.0f} GB"],
        ["Load at the start", f"{os.getloadavg()[0]:.1f}"],
        ["System", f"{platform.system()} {platform.release()}, Python {platform.python_version()}"],
        ["Servers", f"MySQL {server_version(servers.mysql())}, MariaDB {server_version(servers.mariadb())}"],
        ["Packages", ", ".join(f"{name} {version(name)}" for name in PACKAGES)],
        ["Peers", ", ".join(f"{name} {version(name)}" for name in PEERS)],
    ]
    print_table("## Machine", ["Part", "Measured on"], rows)


def run(name: str, quick: bool) -> bool:
    """In a process of its own, since Airflow and Django each read their settings once."""
    print(f"\n## {name}", flush=True)
    # Without cached bytecode, every import would be measured with its compilation.
    env = {key: value for key, value in os.environ.items() if not key.startswith(("AIRFLOW", "PYTHONDONTWRITE"))}
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="airflow-home-") as home:
        env |= {"AIRFLOW_HOME": home, "AIRFLOW__LOGGING__LOGGING_LEVEL": "WARNING", QUICK_VARIABLE: "1" * quick}
        env["AIRFLOW__MYSQLLOCK__FAILOVER_DELAY"] = "0"  # The servers have only just started.
        failed = subprocess.call([sys.executable, "-m", f"benchmarks.{name}"], cwd=ROOT, env=env)
    print(f"\n({name} {'failed after' if failed else 'took'} {time.monotonic() - began:.0f} s)", file=sys.stderr)
    return not failed


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", type=str.lower, metavar="name", help=f"default: {' '.join(NAMES)}")
    parser.add_argument("--quick", action="store_true", help="only show that they run: too few samples to quote")
    args = parser.parse_args()
    if unknown := set(args.names) - set(NAMES):
        parser.error(f"there is no benchmark {min(unknown)!r}; choose from {', '.join(NAMES)}")
    print_machine()
    if args.quick:
        print("\n**A quick run: too few samples to quote.**")
    if failed := [name for name in args.names or NAMES if not run(name, args.quick)]:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
