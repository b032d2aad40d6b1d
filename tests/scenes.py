"""Runs of the DAGs in dags/lock_outcomes.py around one lock, and a way to play many such scenes side by side."""

import itertools
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from operator import itemgetter

import pytest
from holders import is_waited_for, owner


class Scene:
    def __init__(self, airflow, server):
        self.airflow, self.server = airflow, server
        self.lock = f"scene.{uuid.uuid4().hex[:12]}"
        self.folder = airflow.scratch / self.lock
        self.folder.mkdir()

    def trigger(self, dag_id, who, note=None, **conf):
        conf = {"lock": self.lock, "conn": self.server.flavor, "who": who, **conf}
        return self.airflow.trigger(dag_id, conf, note=note)

    def holder(self, dag_id, **conf):
        """Start a run, and return when its work is under way."""
        run = self.trigger(dag_id, "old", **conf)
        run.until(lambda: self.ticks("old"), timeout=240, what="the work to start")
        return run

    def waiter(self, dag_id="lock_waits", **conf):
        run = self.trigger(dag_id, "new", seconds=0.1, **conf)
        run.until(lambda: is_waited_for(self.server, self.lock), timeout=240, what="the task to wait")
        return run

    def ticks(self, who):
        return [float(line) for path in self.folder.glob(f"{who}.*ticks") for line in path.read_text().split()]

    def last_tick(self, who="old"):
        time.sleep(0.2)  # Long enough for a process that lives on to leave another.
        return max(self.ticks(who))

    def assert_no_overlap(self, count):
        spans = sorted(
            (min(ticks), max(ticks))
            for path in self.folder.glob("*.ticks")
            if (ticks := [float(line) for line in path.read_text().split()])
        )
        assert len(spans) == count
        assert all(earlier[1] < later[0] for earlier, later in itertools.pairwise(spans))

    def kill_session(self):
        self.server.sql(f"KILL {owner(self.server, self.lock)}")


def side_by_side(cases):
    """A module's fixture and test, which play each selected (function, flavor) on a scene of its own."""

    @pytest.fixture(scope="module")
    def played(request, airflow):
        airflow.load("lock_outcomes.py")
        selected = [item.callspec.params for item in request.session.items if getattr(item, "function", None) is test]
        futures = {}
        with ThreadPoolExecutor(4) as pool:
            for case, flavor in map(itemgetter("case", "flavor"), selected):
                with suppress(pytest.skip.Exception):
                    futures[case, flavor] = pool.submit(case, Scene(airflow, request.getfixturevalue(flavor)))
            yield futures

    @pytest.mark.parametrize(("case", "flavor"), cases)
    def test(request, played, case, flavor):
        request.getfixturevalue(flavor)  # Skips, if that server is not installed.
        played[case, flavor].result()

    return played, test
