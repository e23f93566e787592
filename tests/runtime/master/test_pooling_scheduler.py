"""The schedulers of pooling models, with a stage whose output for a token is its value."""

import random

import numpy as np
import pytest

from cake_planner.batching import MAX_BATCH_SAMPLES
from cake_planner.model.shape import PoolingShape
from cake_runtime.batch import StepResult
from cake_runtime.master.limits import BatchLimits
from cake_runtime.master.pooling_job import PoolingInput, PoolingJob
from cake_runtime.master.pooling_scheduler import DecoderScheduler, EncoderScheduler
from cake_runtime.master.scheduler import Scheduler

MEAN = PoolingShape("embed", 1, mode="mean")
LIMITS = BatchLimits(tokens=512)
both = pytest.mark.parametrize(
    "make",
    [EncoderScheduler, lambda: DecoderScheduler(Scheduler(False, False))],
    ids=["enc", "dec"],
)


def job_of(scheduler, lengths, values=None):
    values = values or random.Random(0)
    inputs = [PoolingInput([values.randrange(99) for _ in range(n)]) for n in lengths]
    scheduler.add(job := PoolingJob(inputs, MEAN))
    return job


def step(scheduler):
    """Fills the pipeline, and returns the oldest batch once its result has been applied."""
    while scheduler.next_batch():
        pass
    batch = scheduler.in_flight[0]
    sums = [np.float32(sum(chunk.tokens)).tobytes() for chunk in batch.chunks]
    scheduler.update(StepResult(vectors=sums))
    return batch


@both
@pytest.mark.parametrize("seed", range(10))
def test_every_input_gets_its_vector_through_cancellations_and_new_routes(make, seed):
    events, scheduler, jobs = random.Random(seed), make(), []
    scheduler.reset(50, 2, LIMITS)
    for turn in range(10_000):
        if turn < 40 and events.random() < 0.4:
            lengths = events.choices([1, 2, 17, 100, 512, 800], k=events.randint(1, 12))
            jobs.append(job_of(scheduler, lengths, events))
        if scheduler.jobs and events.random() < 0.02:
            scheduler.end(events.choice([*scheduler.jobs]), "cancelled")
        if events.random() < 0.03:
            scheduler.reset(50, events.randint(1, 3), LIMITS)
        if scheduler.jobs or scheduler.in_flight:
            batch = step(scheduler)
            assert batch.rows <= 512 or len(batch.chunks) == 1
        elif turn >= 40:
            break
    assert not scheduler.jobs and scheduler.pool.free == scheduler.pool.size
    done = [job for job in jobs if job.finish == "stop"]
    assert done
    for job in done:
        np.testing.assert_allclose(job.vectors[:, 0], [np.mean(i.tokens) for i in job.inputs], 1e-5)


@both
def test_a_small_request_does_not_wait_for_a_large_one(make):
    (scheduler := make()).reset(500, 1, LIMITS)
    large = job_of(scheduler, [200] * 500)
    step(scheduler)
    small = job_of(scheduler, [10, 30])
    for _ in range(4):
        step(scheduler)
    assert small.finish == "stop" and large.computed < 3000


@both
def test_short_inputs_do_not_starve_a_long_one(make):
    (scheduler := make()).reset(500, 1, LIMITS)
    job_of(scheduler, [3] * 5000)
    long = job_of(scheduler, [512])
    for _ in range(4):
        assert step(scheduler).samples <= MAX_BATCH_SAMPLES
    assert long.finish == "stop"


def test_an_encoders_batches_are_nearly_full():
    (scheduler := EncoderScheduler()).reset(0, 1, LIMITS)
    job, batches = job_of(scheduler, random.Random(0).choices(range(5, 257), k=300)), 0
    while not job.finish:
        batches += bool(step(scheduler))
    assert job.tokens / (512 * batches) > 0.95


@both
def test_a_bad_result_fails_only_the_requests_in_its_batch(make):
    (scheduler := make()).reset(500, 1, LIMITS)
    for result in StepResult(error="no memory"), StepResult(vectors=[b"12345678"]):
        first = job_of(scheduler, [512])
        scheduler.next_batch()
        second = job_of(scheduler, [5])
        assert scheduler.update(result) == [first] and first.finish == "error"
        step(scheduler)
        assert second.finish == "stop"
