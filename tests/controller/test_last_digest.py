"""A run whose digests are sampled goes on until all ranks have one of the same last step."""

from histories import Model, state_at
from trainquake.controller.probes.digests import DigestRequests
from trainquake.history import events as ev
from trainquake.history.records import Records
from trainquake.host.protocol.messages import StopSampling


class Ended:
    """Two replicas that have made five steps with a digest each, when the job has run its length."""

    def __init__(self, sampling=True):
        self.model, self.told = Model(replicas=2), []
        self.records = Records(self.model.train(1).timeline().plan)
        self.requests = DigestRequests(self.records, self.told.append)
        self.seen = 0
        self.train(4)
        for replica in (0, 1):
            self.digest(replica, 5, sampling=sampling)
        self.requests.stop_sampling()

    def train(self, steps=1, **which):
        """The digests are left for the test to deliver."""
        for event in self.model.train(steps, **which).events[self.seen :]:
            if not isinstance(event, ev.Digest):
                self.records.add(event)
        self.seen = len(self.model.events)

    def digest(self, replica, step, **fields):
        state = None if fields.get("sampled_out") else state_at(step)
        event = ev.Digest(
            t=self.model.t, replica=replica, attempt=0, rank=0, state=state, step=step, **fields
        )
        self.records.add(event)
        self.requests.observe(event)


def test_a_job_that_was_not_sampling_is_not_kept():
    assert not Ended(sampling=False).requests.is_owed


def test_the_run_waits_for_the_slower_replica_s_digest():
    job = Ended()
    assert job.requests.is_owed
    job.train()
    job.digest(0, 6)
    job.train(only=[0])
    assert job.requests.is_owed
    job.digest(1, 6)
    assert not job.requests.is_owed


def test_a_probe_that_still_samples_is_told_again_and_both_report_the_next_step():
    job = Ended()
    job.train()
    job.digest(0, 6)
    job.digest(1, 6, sampled_out=True, sampling=True)
    assert job.told == [StopSampling()] * 2
    job.train()
    job.digest(1, 7)
    assert job.requests.is_owed
    job.digest(0, 7)
    assert not job.requests.is_owed


def test_a_replica_that_does_not_keep_up_is_not_waited_for():
    job = Ended()
    job.train(10, only=[0])
    job.digest(0, 15)
    assert not job.requests.is_owed
