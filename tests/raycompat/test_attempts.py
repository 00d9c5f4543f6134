"""What a driver's core log and the job events say, in Ray 2.61's words."""

from raykeeper.raycompat.logs.failures import attempts_in
from raykeeper.raycompat.state.events import rows_in
from raykeeper.raycompat.state.jobs import fold_jobs

TASK, CALL, NODE = "c8ef45ccd0112571" + "f" * 24 + "01000000", "84a35b042e7c1f96" + "e5" * 16, "1e" * 28


def test_an_attempt_is_final_only_if_ray_gave_up_on_its_task():
    lines = [
        f"task_manager.cc:1696: Task attempt {CALL} failed with error ACTOR_DIED Fail immediately? 0",
        f"task_manager.cc:1696: Task attempt {TASK} failed with error NODE_DIED Fail immediately? 0, "
        f'error info error_message: "The node is dead. node ID: {NODE}.\\nSee the logs."',
        f"task_manager.cc:1667: Task failed: RpcError: task_id={TASK}, task_name=train, job_id=01000000",
    ]

    retried, final = attempts_in(lines)

    assert (retried.name, retried.actor) == (None, "e5" * 16)
    assert (final.name, final.actor, final.node, final.error_type) == ("train", None, NODE, "NODE_DIED")
    assert final.message.endswith("\nSee the logs.")


def test_a_submission_that_ray_failed_has_its_reason():
    message = "Completed a ray job train with a status FAILED. runtime_env setup failed: no conda.\nMore."
    event = {"source_type": "JOBS", "timestamp": 1.0, "message": message}

    ((_, job),) = rows_in(event | {"custom_fields": {"submission_id": "train"}})

    assert (job["status"], job["message"]) == ("FAILED", "runtime_env setup failed: no conda.\nMore.")


def test_a_submission_that_ray_has_accepted_is_pending_until_its_driver_joins():
    event = {"source_type": "JOBS", "timestamp": 1.0, "message": "Started a ray job train."}
    ((_, accepted),) = rows_in(event | {"custom_fields": {"submission_id": "train"}})
    driver = {"submission_id": "train", "job_id": "02000000"}

    assert [job["status"] for job in fold_jobs([accepted])] == ["PENDING"]
    assert [job["status"] for job in fold_jobs([driver, accepted])] == ["RUNNING"]
