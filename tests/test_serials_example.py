"""The example DAG for serial numbers, under a real Airflow."""


def test_runs_get_consecutive_numbers_and_a_cleared_task_keeps_its_own(airflow, mysql):
    airflow.load("order_batches.py")
    runs = [
        airflow.trigger("order_batches", logical_date=f"2026-{day}T00:00:00Z") for day in ("04-29", "04-30", "05-01")
    ]
    assert [run.wait(240) for run in runs] == ["success"] * 3
    numbers = [run.xcom("open_batch") for run in runs]
    assert sorted(numbers) == ["BATCH-202604-0001", "BATCH-202604-0002", "BATCH-202605-0001"]

    cleared = runs[0]
    cleared.clear("open_batch")
    cleared.until(lambda: (task := cleared.task("open_batch"))["try_number"] == 2 and task["state"] == "success", 240)
    assert cleared.xcom("open_batch") == numbers[0]
    assert mysql.sql("SELECT COUNT(*) FROM order_batches") == [(3,)]
