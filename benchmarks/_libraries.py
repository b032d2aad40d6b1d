"""This package and its peers behind one interface, all on PyMySQL and used as their manuals say.

Each is a context manager that takes an `Address` and gives `lock`; `with lock(name):` waits for the lock and holds it.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from typing import Any, Self

import django
import pymysql
import PyMySQLLock
import sqlalchemy
import sqlalchemy_dlock
from django.conf import settings
from django.db import connections
from django_mysql.locks import Lock as DjangoLock
from tooz import coordination

from airflow_provider_mysqllock._core.lock.lease import heartbeat_interval
from airflow_provider_mysqllock._core.lock.options import DEFAULT_LEASE
from devstack.processes import make_hook
from devstack.servers import Server

Lock = Callable[[Any], AbstractContextManager[Any]]

PREFIX = "app."
"""Every name starts with this, because django-mysql puts the database's name in front."""
PATIENCE = 600


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    password: str
    ca_file: str | None
    """With one, TLS is on and the server's identity is verified."""
    lease: float

    @classmethod
    def of(cls, server: Server, *, port: int | None = None, tls: bool = False, lease: float = DEFAULT_LEASE) -> Self:
        return cls(server.host, port or server.port, server.passwords["app"], server.ca_file if tls else None, lease)

    @property
    def driver_args(self) -> dict[str, Any]:
        tls = {"ssl": {"ca": self.ca_file}} if self.ca_file else {"ssl_disabled": True}
        return {"host": self.host, "port": self.port, "user": "app", "password": self.password, "database": "app"} | tls

    def hook(self) -> Any:
        """With every protection on, as in a worker's task."""
        extra = {"ssl_mode": "VERIFY_IDENTITY", "ssl_ca": self.ca_file} if self.ca_file else {"ssl_mode": "DISABLED"}
        fields = {"host": self.host, "port": self.port, "login": "app", "password": self.password, "schema": "app"}
        connection = json.dumps({"conn_type": "mysql", **fields, "extra": extra})
        return make_hook(connection, lease=self.lease, force_stop=True, log_sql=False)


@contextmanager
def ours(address: Address) -> Iterator[Lock]:
    with address.hook() as hook:
        yield lambda name: hook.lock(name, timeout=PATIENCE)


@contextmanager
def bare(address: Address) -> Iterator[Lock]:
    @contextmanager
    def lock(name: str) -> Iterator[None]:
        cursor.execute("SELECT GET_LOCK(%s, %s)", (name, PATIENCE))
        if cursor.fetchone() != (1,):
            raise TimeoutError(name)
        try:
            yield
        finally:
            cursor.execute("SELECT RELEASE_LOCK(%s)", (name,))

    with closing(pymysql.connect(**address.driver_args, autocommit=True)) as connection:
        cursor = connection.cursor()
        yield lock


@contextmanager
def tooz(address: Address) -> Iterator[Lock]:
    query = f"?ssl_ca={address.ca_file}" if address.ca_file else ""
    url = f"mysql://app:{address.password}@{address.host}:{address.port}/app{query}"
    coordinator = coordination.get_coordinator(url, b"benchmark")
    coordinator.start()
    locks: dict[str, Any] = {}  # Making one builds a TLS context, so each is made once.

    @contextmanager
    def lock(name: str) -> Iterator[None]:
        if name not in locks:
            locks[name] = coordinator.get_lock(name.encode())
        if not locks[name].acquire(timeout=PATIENCE):
            raise TimeoutError(name)
        try:
            yield
        finally:
            locks[name].release()

    yield lock
    coordinator.stop()


@contextmanager
def pymysqllock(address: Address) -> Iterator[Lock]:
    locker = PyMySQLLock.Locker(**address.driver_args)

    @contextmanager
    def lock(name: str) -> Iterator[None]:
        held = locker.lock(name)
        # It pings as often as the hook does.
        if not held.acquire(PATIENCE, refresh_interval_secs=heartbeat_interval(address.lease)):
            raise TimeoutError(name)
        try:
            yield
        finally:
            held.release()

    yield lock


@contextmanager
def dlock(address: Address) -> Iterator[Lock]:
    engine = sqlalchemy.create_engine(
        "mysql+pymysql://", connect_args=address.driver_args, poolclass=sqlalchemy.NullPool
    )
    with engine.connect() as connection:
        yield lambda name: sqlalchemy_dlock.create_sadlock(connection, name, contextual_timeout=PATIENCE)


def set_up_django(*apps: str) -> None:
    pymysql.version_info = (2, 2, 1, "final", 0)  # Django checks for this release of mysqlclient.
    pymysql.install_as_MySQLdb()
    database = {"ENGINE": "django.db.backends.mysql", "NAME": "app", "USER": "app"}
    settings.configure(INSTALLED_APPS=apps, DATABASES={"default": database})
    django.setup()


@contextmanager
def django_mysql(address: Address) -> Iterator[Lock]:
    if not settings.configured:
        set_up_django()
    with closing(connections["default"]) as connection:
        connection.settings_dict["OPTIONS"] = address.driver_args
        yield lambda name: DjangoLock(name.removeprefix(PREFIX), acquire_timeout=PATIENCE)


OURS, BARE = "This package", "Bare PyMySQL"
LIBRARIES = {
    OURS: ours,
    BARE: bare,
    "tooz": tooz,
    "PyMySQLLock": pymysqllock,
    "sqlalchemy-dlock": dlock,
    "django-mysql": django_mysql,
}
