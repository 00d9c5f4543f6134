"""What is written to and read from a job's record in the GCS, against Ray's own classes."""

import pytest
from ray.dashboard.modules.job.common import JobErrorType, JobInfo, JobStatus

from raykeeper.raycompat.state import submissions


def test_ray_can_read_a_job_that_we_have_marked_as_failed():
    record = JobInfo(JobStatus.RUNNING, "sleep 9", driver_node_id="a1").to_json()

    job = JobInfo.from_json(record | submissions.failure(record, alive=(), now=1.0))

    assert (job.status, job.error_type) == (JobStatus.FAILED, JobErrorType.JOB_SUPERVISOR_ACTOR_DIED)


@pytest.mark.parametrize("error", JobErrorType)
def test_a_job_on_a_live_node_was_lost_only_if_its_supervisor_was(error):
    job = {"submission_id": "a", "status": "FAILED", "driver_node_id": "a1", "error_type": error.value}
    lost = (JobErrorType.JOB_SUPERVISOR_ACTOR_DIED, JobErrorType.JOB_SUPERVISOR_ACTOR_START_FAILURE)

    assert submissions.was_lost(job, alive={"a1"}) is (error in lost)
