"""Programs from conda-forge, downloaded into `.cache` on first use."""

import asyncio
import fcntl
from pathlib import Path

from devstack import ROOT


def programs(package: str, version: str) -> Path:
    prefix = ROOT / ".cache" / f"{package.removesuffix('-server')}-{version}"
    prefix.mkdir(parents=True, exist_ok=True)
    with (prefix / "install.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / "installed").exists():
            asyncio.run(_install(f"{package} {version}.*", prefix))
            (prefix / "installed").touch()
    return prefix / "bin"


async def _install(spec: str, prefix: Path) -> None:
    import rattler

    records = await rattler.solve(["conda-forge"], [spec], virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, target_prefix=prefix, show_progress=False)
