"""The virtual world on a real Cluster, whose workers choose among the shards as real ones do."""

from collections import Counter, defaultdict

from fairqueue._broker import leasing, mail, records, reports
from fairqueue._broker.across.worker import Listeners, ShardedCalls
from fairqueue._broker.leasing import WorkerInfo
from tests.support.virtual import QUEUE_SUMS, Started, World, by_worker

# What a drained shard may keep, besides what `World.assert_clean` allows.
_HOLDS_WORK = (
    ":tasks",
    ":payloads",
    ":strands",
    ":locks",
    ":uses",
    ":holders",
    ":lane:",
    ":strand:",
)


class ClusterWorld(World):
    def __init__(self, cluster, shards=16):
        super().__init__(f"{cluster.url}?shards={shards}")
        self.cluster, self.workers, self._queues = cluster, {}, {}
        self._by_node = defaultdict(list)
        for shard in self.broker.shards:
            self._by_node[cluster.node_of(shard.number)].append(shard)

    def worker(self, name):
        if name not in self.workers:
            self.workers[name] = ShardedCalls(self.broker, name, Listeners())
        return self.workers[name]

    def fetch(self, free=1, queues="q", endings=(), worker="w", **options):
        calls, names = self.worker(worker), queues.split()
        number, self.next_lease = self.next_lease, self.next_lease + free
        if free:
            self._queues[worker] = names
            self._carry_letters()
            self._take_tokens(calls, names, "wake" if calls.is_starved else "news")
        self.fetched = calls.fetch(number, free, names, endings, **options)
        calls.shards.carry_letters()
        assert not calls.shards.down
        if free and calls.is_starved and self._take_tokens(calls, names, "wake"):
            self.fetched = self.fetched._replace(again_in_s=0)
        tasks = enumerate(self.fetched.tasks, number)
        return [Started(leasing.lease_id(worker, n), stored, self.t) for n, stored in tasks]

    def _carry_letters(self):
        """Those that no call of a worker has met."""
        for node, shards in self._by_node.items():
            pipeline = node.redis.pipeline(transaction=False)
            for shard in shards:
                pipeline.exists(f"{shard.keys.shared}2:mail")
            if any(pipeline.execute()):
                mail.carry_all(self.broker)

    def _take_tokens(self, calls, queues, kind):
        """As the worker's waiting threads do."""
        has_any = False
        for node, shards in self._by_node.items():
            places = [(shard, queue) for shard in shards for queue in queues]
            pipeline = node.redis.pipeline(transaction=False)
            for shard, queue in places:
                pipeline.delete(shard.keys.queue(queue, kind))
            for (shard, queue), found in zip(places, pipeline.execute(), strict=True):
                if found:
                    has_any = True
                    calls.fetcher.turns(queue).wake(shard.number)
        return has_any

    def renew(self, *tasks):
        """Each worker also looks at every shard, as it does at each heartbeat."""
        gone = []
        for worker, own in by_worker(tasks):
            running_us = [(task.lease, self.ending(task).took_us) for task in own]
            gone += self.worker(worker).renew(running_us)
        for worker, queues in self._queues.items():
            for shard in self.broker.shards:
                self.worker(worker).fetcher.survey(shard.number, queues, None)
            self.worker(worker).shards.carry_letters()
        return gone

    def settle(self, task, cost, tokens):
        leasing.settle(self.broker.of_tenant(task.tenant), task.lease, cost, tokens)

    def keep_slots(self, worker, keeping):
        self.worker(worker).keep_slots(keeping, 3)

    def sweep(self, queues="q", insist=True):
        calls, info = self.worker("sweeper"), WorkerInfo("sweeper", "host", 1, queues.split(), "")
        swept = calls.sweep(info, 15, insisted=info.queues if insist else ())
        oldest = dict.fromkeys(info.queues, (0, "")) | swept.oldest
        while swept.again_in_s == 0:
            swept = calls.sweep(info, 15, is_regular=False)
            oldest |= swept.oldest
        calls.shards.carry_letters()
        assert not calls.shards.down
        return swept._replace(oldest=oldest)

    def reports(self, queue="q"):
        found = []
        for shard in self.broker.shards:
            lease = ""
            while taken := reports.take(shard, queue, new := f"r{next(self._ids)}", lease):
                found += [(kind, task.task_id if task else name) for kind, name, task in taken]
                lease = new
        return found

    def counts(self, queue="q"):
        each = (records.take_snapshot(shard, queue, 0, 1).counts for shard in self.broker.shards)
        return sum(each, Counter())

    def assert_clean(self, queues="q"):
        self.sweep(queues)
        for name in queues.split():
            self.reports(name)
            self.assert_balanced(name)
            queue = self.queue(name)
            assert {figure: queue[figure] for figure in QUEUE_SUMS if queue[figure]} == {}
        stored = self.cluster.keys()
        assert [key for key in stored if any(it in key for it in _HOLDS_WORK)] == []
