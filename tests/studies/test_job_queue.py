"""The dispatcher under Ray's pool and the sweeps', on workers that finish in any order and die."""

import random
from collections import Counter

import pytest

from fedopt.core.errors import RunError
from fedopt.executors.job_queue import JobQueue, Lost, WorkerDiedError


class Squares(JobQueue):
    """A job kills its worker the first `deaths[job]` times. The key None stands for starting."""

    attempts = 3

    def __init__(self, size, deaths, rng):
        super().__init__()
        self.size, self.deaths, self.rng, self.tries, self.jobs = size, deaths, rng, Counter(), {}
        self._add_workers(size)

    def _start_worker(self):
        worker = object()
        return worker, self._submit(worker, None)

    def _submit(self, worker, payload):
        assert worker not in self.jobs and len(self.jobs) < self.size
        self.jobs[worker] = payload
        return worker

    def _wait(self, futures):
        return self.rng.choice(futures)

    def _receive(self, worker, future, starting):
        job = self.jobs.pop(worker)
        self.tries[job] += 1
        if self.tries[job] <= self.deaths.get(job, 0):
            raise WorkerDiedError("killed")
        return None if starting else job**2


@pytest.mark.parametrize("ordered", [True, False])
def test_each_job_ends_once_and_only_a_few_run_ahead(ordered):
    for rng in map(random.Random, range(50)):
        deaths = {job: rng.choice([0, 0, 1, 2, 3, 9]) for job in range(rng.randrange(20))}
        pool, seen = Squares(rng.randint(1, 4), deaths, rng), []
        for index, result in pool._dispatch(deaths, ordered):
            assert isinstance(result, Lost) if deaths[index] >= 3 else result == index**2
            assert pool.tries[index] == min(deaths[index] + 1, 3)
            assert len(pool.tries.keys() - {None}) <= len(seen) + 2 * pool.size
            seen.append(index)
        assert (seen if ordered else sorted(seen)) == list(deaths)


def test_two_calls_may_take_turns():
    pool = Squares(2, {1: 1, 12: 2}, random.Random(0))
    pairs = zip(pool._dispatch(range(10), True), pool._dispatch(range(10, 20), True), strict=True)
    assert [(a, b) for (_, a), (_, b) in pairs] == [(n**2, (n + 10) ** 2) for n in range(10)]


def test_workers_that_never_start_end_the_run():
    with pytest.raises(RunError, match=r"die as they start.*killed"):
        list(Squares(2, {None: 99}, random.Random(0))._dispatch([1], True))
