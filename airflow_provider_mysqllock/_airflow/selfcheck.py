"""Check that Airflow has the names outside its public interface that this package overrides or reads.

An override of a method that was renamed is never called, and its task would run without the lock. So before the
first use of a part of the table, every name in that part must exist. To rely on another name, add a line.
"""

import inspect
from functools import cache
from pkgutil import resolve_name
from typing import Literal

import airflow

from airflow_provider_mysqllock._airflow.version import AIRFLOW_VERSION
from airflow_provider_mysqllock.errors import LockError

Part = Literal["parsing", "running", "sql", "database"]

# Each line is "module:path.name", with the first Airflow release in which we use it. The parts are checked
# separately because each process imports only some of these modules.
NAMES: dict[Part, dict[str, tuple[int, int]]] = {
    # Checked when a DAG file imports an operator, the decorator or the task group.
    "parsing": {
        "airflow.sdk:BaseOperator._do_render_template_fields": (3, 2),
        "airflow.sdk:BaseOperator.inherits_from_empty_operator": (3, 2),
        "airflow.sdk:BaseOperator.inherits_from_skipmixin": (3, 2),
        "airflow.sdk:BaseOperator.on_failure_fail_dagrun": (3, 2),
        "airflow.sdk:BaseOperator.operator_class": (3, 2),
        "airflow.sdk:BaseOperator.resolve_template_files": (3, 2),
        "airflow.sdk:BaseOperator.resume_execution": (3, 2),
        "airflow.sdk:BaseOperator.start_from_trigger": (3, 2),
        "airflow.sdk:BaseOperator.start_trigger_args": (3, 2),
        "airflow.sdk:DAG.get_template_env": (3, 2),
        "airflow.sdk:TaskGroup.iter_tasks": (3, 2),
        "airflow.sdk:DAG.validate": (3, 2),
        "airflow.sdk.bases.decorator:DecoratedOperator.get_python_source": (3, 2),
        "airflow.sdk.bases.decorator:_TaskDecorator.__attrs_post_init__": (3, 2),
        "airflow.sdk.bases.decorator:_TaskDecorator._expand": (3, 2),
        "airflow.sdk.bases.decorator:_TaskDecorator.kwargs": (3, 2),
        "airflow.sdk.bases.decorator:_TaskDecorator.override": (3, 2),
        "airflow.sdk.bases.decorator:_TaskDecorator.partial": (3, 2),
        "airflow.sdk.bases.operator:TRIGGER_FAIL_REPR": (3, 2),
        "airflow.sdk.bases.operator:TriggerFailureReason.TRIGGER_FAILURE": (3, 2),
        "airflow.sdk.bases.operator:TriggerFailureReason.TRIGGER_TIMEOUT": (3, 2),
        "airflow.sdk.definitions._internal.loop:LoopTaskGroup.max_iterations": (3, 4),
        "airflow.sdk.definitions.mappedoperator:MappedOperator.partial_kwargs": (3, 2),
        "airflow.sdk.definitions.mappedoperator:MappedOperator.start_from_trigger": (3, 2),
        "airflow.sdk.definitions.mappedoperator:MappedOperator.unmap": (3, 2),
        "airflow.sdk.definitions.mappedoperator:OperatorPartial._expand": (3, 2),
        "airflow.sdk.definitions.xcom_arg:PlainXComArg.operator": (3, 2),
        "airflow.sdk.exceptions:DagRunTriggerException": (3, 2),
        "airflow.sdk.exceptions:TaskAwaitingInput": (3, 3),
        "airflow.providers.standard.operators.python:ShortCircuitOperator.ignore_downstream_trigger_rules": (3, 2),
    },
    # Checked before a task asks for a lock.
    "running": {
        "airflow.sdk:BaseOperator.is_async": (3, 2),
        "airflow.sdk:BaseOperator.retry_policy": (3, 3),
        "airflow.sdk:Context.task_reschedule_count": (3, 2),
        "airflow.sdk._shared.observability.metrics.stats:Stats": (3, 2),
        "airflow.sdk.api.datamodels._generated:DagRun.clear_number": (3, 2),
        "airflow.sdk.api.datamodels._generated:DagRun.partition_key": (3, 2),
        "airflow.sdk.api.datamodels._generated:DagRun.triggering_user_name": (3, 2),
        "airflow.sdk.api.datamodels._generated:DagRunType.ASSET_MATERIALIZATION": (3, 2),
        "airflow.sdk.api.datamodels._generated:DagRunType.ASSET_TRIGGERED": (3, 2),
        "airflow.sdk.api.datamodels._generated:DagRunType.BACKFILL": (3, 2),
        "airflow.sdk.api.datamodels._generated:DagRunType.OPERATOR_TRIGGERED": (3, 3),
        "airflow.sdk.api.datamodels._generated:TIRunContext.next_method": (3, 2),
        "airflow.sdk.definitions.param:ParamsDict.dump": (3, 2),
        "airflow.sdk.execution_time.comms:CommsDecoder.asend": (3, 2),
        "airflow.sdk.execution_time.comms:CommsDecoder.send": (3, 2),
        "airflow.sdk.execution_time.task_runner:RuntimeTaskInstance._ti_context_from_server": (3, 2),
        "airflow.sdk.execution_time.task_runner:RuntimeTaskInstance.get_dag": (3, 2),
        "airflow.sdk.execution_time.task_runner:RuntimeTaskInstance.get_first_reschedule_date": (3, 2),
        "airflow.sdk.execution_time.task_runner:RuntimeTaskInstance.get_task_states": (3, 2),
        "airflow.sdk.execution_time.task_runner:RuntimeTaskInstance.get_ti_count": (3, 2),
        "airflow.sdk.execution_time.task_runner:RuntimeTaskInstance.max_tries": (3, 2),
        "airflow.sdk.execution_time.task_runner:SUPERVISOR_COMMS": (3, 2),
        "airflow.sdk.execution_time.task_runner:_xcom_push_to_db": (3, 2),
        "airflow.triggers.base:BaseTaskEndEvent.task_instance_state": (3, 2),
        "airflow.triggers.base:BaseTaskEndEvent.xcoms": (3, 2),
        "airflow.triggers.base:BaseTrigger.on_kill": (3, 3),
        "airflow.triggers.base:BaseTrigger.task_instance": (3, 3),
    },
    # Checked before a SQL operator is given the lock's session.
    "sql": {
        "airflow.providers.common.sql.operators.sql:BaseSQLOperator._hook": (3, 2),
        "airflow.providers.common.sql.operators.sql:BaseSQLOperator.conn_id_field": (3, 2),
        "airflow.providers.common.sql.operators.sql:BaseSQLOperator.get_db_hook": (3, 2),
    },
    # Checked before the metadata database is read, which a task never does.
    "database": {
        "airflow.models.connection:Connection.get_connection_from_secrets": (3, 2),
        "airflow.models.connection:Connection.get_team_name": (3, 2),
        "airflow.models.dag:DagModel.get_team_name": (3, 2),
        "airflow.models.dag:DagModel.is_paused": (3, 2),
        "airflow.models.dagrun:DagRun.dag": (3, 2),
        "airflow.models.dagrun:DagRun.dag_run_note": (3, 2),
        "airflow.models.dagrun:DagRun.fetch_task_instances": (3, 2),
        "airflow.models.dagrun:DagRun.queued_at": (3, 2),
        "airflow.models.dagrun:DagRun.update_state": (3, 2),
        "airflow.models.dagrun:DagRunNote.content": (3, 2),
        "airflow.models.taskinstance:TaskInstance.last_heartbeat_at": (3, 2),
        "airflow.models.taskinstance:TaskInstance.next_method": (3, 2),
        "airflow.models.taskinstance:TaskInstance.scheduled_dttm": (3, 2),
        "airflow.models.taskinstance:TaskInstance.updated_at": (3, 2),
        "airflow.models.taskinstance:clear_task_instances": (3, 2),
        "airflow.models.team:Team.get_all_team_names": (3, 2),
        "airflow.models.xcom:XComModel.get_many": (3, 2),
        "airflow.models.xcom:XComModel.set": (3, 2),
        "airflow.models.xcom:XComModelV2.task_instance_id": (3, 4),
    },
}


@cache
def require(part: Part) -> None:
    """:raises LockError: this Airflow lacks a name in that part of the table."""
    if missing := [name for name, since in NAMES[part].items() if since <= AIRFLOW_VERSION and not _exists(name)]:
        raise LockError(
            f"airflow-provider-mysqllock cannot work safely on Airflow {airflow.__version__}, which has no "
            f"{', '.join(missing)}. Install a release of the provider that supports this Airflow."
        )


def _exists(name: str) -> bool:
    """Whether a module or class has an attribute, or declares it in an annotation or as an argument of ``__init__``."""
    module, _, path = name.partition(":")
    owner_path, _, attribute = path.rpartition(".")
    try:
        owner = resolve_name(f"{module}:{owner_path}")
    except ImportError, AttributeError:
        return False
    if hasattr(owner, attribute) or attribute in inspect.get_annotations(owner):
        return True
    return inspect.isclass(owner) and attribute in inspect.signature(owner.__init__).parameters
