"""The released package, for tests that run it beside today's code."""

import io
import subprocess
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path

from devstack import ROOT

COMMIT = "3011eb9"


def read(pattern: str) -> dict[str, str]:
    """The text of each released file whose path matches, by the file's stem."""

    def git(*args: str) -> str:
        return subprocess.check_output(["git", *args], cwd=ROOT, text=True)

    paths = map(Path, git("ls-tree", "-r", "--name-only", COMMIT).splitlines())
    return {path.stem: git("show", f"{COMMIT}:{path}") for path in paths if path.match(pattern)}


def tree() -> Path:
    """A folder that holds only the released package. A process with it on `PYTHONPATH` runs the released code.

    Start that process in another directory than the repository's root, or `python -c` and `python -m` find today's
    package first.
    """
    folder = ROOT / ".cache" / "released" / COMMIT
    if not folder.exists():
        command = ["git", "archive", COMMIT, "airflow_provider_mysqllock"]
        archive = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
        folder.parent.mkdir(parents=True, exist_ok=True)
        with (
            tempfile.TemporaryDirectory(dir=folder.parent) as scratch,
            tarfile.open(fileobj=io.BytesIO(archive)) as tar,
        ):
            unpacked = Path(scratch, "tree")
            tar.extractall(unpacked, filter="data")
            with suppress(OSError):  # Another process has put the same folder there meanwhile.
                unpacked.rename(folder)
    return folder.resolve(strict=True)
