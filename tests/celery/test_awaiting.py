"""`adelay` and `aapply_async`. Were one to block the loop, its test could not reach its end."""

import asyncio
import contextlib
import contextvars
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from celery import Celery, Task, current_app, shared_task, signals
from kombu.exceptions import EncodeError, OperationalError

from fairqueue import FairQueue, QueueFull
from fairqueue._broker.local import local_server
from fairqueue._celery.publishing import threads
from fairqueue.testing import FakeBroker
from tests.support.fleet import Fleet
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.short, pytest.mark.real_redis]
FULL = {"tenants": {"full": {"max_queued": 0}}}


class NoExecutor(ThreadPoolExecutor):
    def submit(self, *arguments, **options):
        raise AssertionError("the loop's default executor was used")


def run(coroutine):
    async def main():
        asyncio.get_running_loop().set_default_executor(NoExecutor())
        return await asyncio.wait_for(coroutine, 60)

    return asyncio.run(main())


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


def nothing():
    pass


def start(count, send):
    return [asyncio.ensure_future(send()) for _ in range(count)]


@contextlib.contextmanager
def frozen(server):
    server.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


@pytest.fixture
def waiters(monkeypatch):
    """The threads of the calls that have had to wait for room."""
    seen, pause = set(), threads.Job.pause

    def noting(job, *arguments):
        seen.add(job.thread)
        pause(job, *arguments)

    monkeypatch.setattr(threads.Job, "pause", noting)
    return seen


@pytest.fixture
def begun():
    """The threads of the publishes that have begun, one entry for each."""
    seen = []

    def note(**_):
        seen.append(threading.current_thread())

    signals.before_task_publish.connect(note)
    yield seen
    signals.before_task_publish.disconnect(note)


def test_they_return_and_raise_what_the_plain_calls_do(fleet):
    tasks = fleet.setup(FULL)
    assert isinstance(run(tasks.work.adelay(account="acme")), fleet.app.AsyncResult)
    assert run(tasks.add.aapply_async((1, 2), None, "mine", tenant="other")).id == "mine"
    for error, call in [
        (QueueFull, tasks.work.adelay("full")),
        (QueueFull, tasks.work.aapply_async(("full",), block=0.05)),
        (TypeError, tasks.add.adelay(1)),
        (EncodeError, tasks.echo.adelay(object())),
    ]:
        with pytest.raises(error):
            run(call)
    assert fleet.queue().queued == 2


@pytest.mark.hook("Task.delay")
def test_every_task_of_the_app_has_them_and_keeps_its_own(server):
    class Mixin:
        adelay = "the mixin's"

    class Mixed(Task, Mixin):
        pass

    class Own(Task):
        async def adelay(self):
            return "own", await super().adelay()

    class Wrapping(Task):
        def apply_async(self, *arguments, **options):
            try:
                return super().apply_async(*arguments, **options, tenant="full", block=0.05)
            except QueueFull:
                return "caught"

    def make(app, name, **options):
        return app.task(name=name, shared=False, lazy=False, **options)(nothing)

    app = Celery(broker=server.url)
    early = make(app, "early")
    FairQueue(app, FULL)
    shared = shared_task(name="awaited.shared")(nothing)
    for task in (early, shared, make(app, "late"), make(app, "base", base=Task)):
        assert run(task.adelay()).id != run(task.aapply_async()).id
    assert make(app, "mixed", base=Mixed).adelay == "the mixin's"
    assert run(make(app, "own", base=Own).adelay())[0] == "own"
    assert run(make(app, "wrapping", base=Wrapping).adelay()) == "caught"
    assert not hasattr(make(Celery(set_as_current=False), "stock"), "adelay")


def test_the_call_sees_the_callers_context_and_app(fleet):
    fleet.setup()
    account, apps = contextvars.ContextVar("account"), []

    def tenant_of():
        apps.append(current_app.main)
        return account.get()

    task = fleet.fq.task(tenant_from=tenant_of, name="job", shared=False)(nothing)

    async def send(name):
        account.set(name)
        await task.adelay()

    async def main():
        await asyncio.gather(send("a"), send("b"))

    run(main())
    assert apps == ["fleet"] * 2
    assert set(fleet.queue().tenants) == {"a", "b"}


def test_a_stop_iteration_reaches_the_caller(fleet):
    class Stopping(Task):
        def delay(self):
            raise StopIteration

    fleet.setup()
    task = fleet.app.task(base=Stopping, name="job", shared=False)(nothing)
    with pytest.raises(RuntimeError, match="StopIteration"):
        run(task.adelay())


@pytest.mark.hook("Task.request_stack")
def test_inside_a_task_the_child_has_its_parent_and_tenant():
    app = Celery(broker="redis://unused", backend="redis://unused", set_as_current=False)
    fq = FairQueue(app)

    @fq.task(bind=True, shared=False)
    def child(self):
        return self.request.parent_id

    @fq.task(bind=True, shared=False, tenant_from="account")
    def parent(self, account):
        sent = run(child.adelay())
        return self.request.children == [sent]

    with FakeBroker(fq) as broker:
        result = run(parent.adelay("acme"))
        assert [(one.tenant, one.result) for one in broker.run()] == [
            ("acme", True),
            ("acme", result.id),
        ]
        assert result.get() is True
        for _ in range(2 * threads.THREADS):
            run(child.adelay())
        assert {(one.tenant, one.result) for one in broker.run()} == {("default", None)}


def test_eager_tasks_run_off_the_loop_and_may_await_others():
    app = Celery(broker="memory://", task_always_eager=True, set_as_current=False)
    fq = FairQueue(app)

    @fq.task(shared=False)
    def inner():
        return fq.current.tenant

    @fq.task(shared=False)
    def outer():
        return run(inner.aapply_async(tenant="acme")).result

    async def main():
        return await asyncio.gather(*start(3 * threads.THREADS, outer.adelay))

    assert {result.get() for result in run(main())} == {"acme"}


@pytest.mark.hook("RedisBackend.on_task_call")
def test_results_are_read_from_any_threads_and_hold_no_subscription_until_then(fleet):
    tasks = fleet.setup()

    async def main():
        calls = (tasks.add.aapply_async((n, n), block=n % 2) for n in range(24))
        return await asyncio.gather(*calls)

    results = run(main())
    assert fleet.redis.pubsub_channels("celery-task-meta-*") == []
    assert pickle.loads(pickle.dumps(results[0])).state == "PENDING"

    def read(result):
        assert result.backend.result_consumer is fleet.app.backend.result_consumer
        return result.get(60)

    with ThreadPoolExecutor(8) as readers:
        values = readers.map(read, results)
        wait_for(lambda: len(fleet.redis.pubsub_channels("celery-task-meta-*")) == 8)
        fleet.worker(slots=2)
        assert list(values) == [2 * n for n in range(24)]
    wait_for(lambda: not fleet.redis.pubsub_channels("celery-task-meta-*"))


def test_a_merged_call_returns_the_waiting_tasks_result(fleet):
    work = fleet.setup(options={"work": {"unique_by": True}}).work
    first = run(work.adelay("acme"))
    assert run(work.adelay("acme")).id == run(work.aapply_async(("acme",), block=1)).id == first.id


def test_the_loop_goes_on_while_the_first_call_meets_a_frozen_redis(fleet, server):
    asked = []
    tasks = fleet.setup(options={"work": {"cost": lambda account: asked.append(account) or 1}})

    async def main():
        with frozen(server):
            call = asyncio.ensure_future(tasks.work.adelay("acme"))
            await until(lambda: asked)
            assert not call.done()
        await call

    run(main())
    assert fleet.queue().queued == 1


def test_a_frozen_redis_holds_up_no_other_app_and_cancelled_calls_stay_unsent(
    fleet, server, begun, tmp_path
):
    tasks = fleet.setup(broker_transport_options={"socket_timeout": 60})
    pool = fleet.app.pool
    for connection in [pool.acquire() for _ in range(pool.limit)]:
        fleet.app.send_task("opens", connection=connection, queue="other")
        connection.release()
    begun.clear()

    async def main(elsewhere):
        with frozen(server):
            calls = start(200, lambda: tasks.work.adelay("acme"))
            await until(lambda: len(begun) == threads.THREADS)
            await elsewhere.work.adelay("acme")
            assert not any(call.done() for call in calls)
            for call in calls[100:]:
                call.cancel()
            await asyncio.wait(calls[100:])
        await asyncio.gather(*calls[:100], tasks.work.adelay("acme"))

    with local_server() as second, Fleet(second.url, tmp_path) as other:
        run(main(other.setup()))
    assert fleet.queue().queued == 101


def test_a_line_of_calls_fails_together_when_redis_stays_frozen(fleet, server):
    quick = {"socket_timeout": 0.3, "socket_connect_timeout": 0.3}
    tried = []
    options = {"work": {"tenant_from": lambda account: tried.append(account) or account}}
    tasks = fleet.setup(options=options, broker_transport_options=quick, task_publish_retry=False)

    async def main():
        with frozen(server):
            calls = start(300, lambda: tasks.work.adelay("acme"))
            errors = await asyncio.gather(*calls, return_exceptions=True)
        assert {type(error) for error in errors} == {OperationalError}
        assert len(tried) <= 3 * threads.THREADS
        await tasks.work.aapply_async(("acme",), retry=True)

    run(main())


def test_another_error_fails_only_its_own_call(fleet):
    tasks, lined_up = fleet.setup(), threading.Event()

    class Failing(Task):
        def delay(self):
            lined_up.wait()
            raise OperationalError("this call's own")

    failing = fleet.app.task(base=Failing, name="job", shared=False)(nothing)

    async def main():
        calls = start(4 * threads.THREADS, failing.adelay)
        calls += start(20, lambda: tasks.work.adelay("acme"))
        await asyncio.sleep(0)
        lined_up.set()
        await asyncio.gather(*calls, return_exceptions=True)

    run(main())
    assert fleet.queue().queued == 20


def test_hundreds_of_waiters_hold_up_no_other_tenant(fleet, waiters):
    tasks = fleet.setup({"tenants": {name: {"max_queued": 0} for name in ("full", "patient")}})

    async def main():
        hostile = start(300, lambda: tasks.work.aapply_async(("full",), block="1h"))
        await until(lambda: len(waiters) == 300)
        await tasks.work.adelay("quiet")
        patient = asyncio.ensure_future(tasks.work.aapply_async(("patient",), block="1h"))
        await until(lambda: len(waiters) == 301)
        fleet.fq.set_tenant("patient", max_queued=1)
        await patient
        with pytest.raises(QueueFull):
            await tasks.work.adelay("full")
        assert fleet.redis.info()["connected_clients"] < 30
        assert not any(call.done() for call in hostile)
        fleet.fq.set_tenant("full", max_queued=300)
        await asyncio.gather(*hostile)

    run(main())
    assert fleet.queue().queued == 302
    wait_for(lambda: not any(thread.is_alive() for thread in waiters))


@pytest.mark.parametrize("limit", [{"max_queued": 1}, {"rate": "1/min"}])
def test_a_cancelled_call_stops_waiting_and_is_never_sent(fleet, waiters, limit):
    tasks = fleet.setup({"tenants": {"acme": limit}})
    tasks.work.delay("acme")

    async def main():
        calls = start(20, lambda: tasks.work.aapply_async(("acme",), block="1h"))
        await until(lambda: len(waiters) == 20)
        for call in calls:
            call.cancel()
        await until(lambda: not any(thread.is_alive() for thread in waiters))
        assert all(call.cancelled() for call in calls)

    run(main())
    assert fleet.queue().totals.accepted == 1


@pytest.mark.parametrize("fork", ["os.fork()", "ctypes.PyDLL(None).fork()"])
def test_a_forked_child_has_threads_of_its_own(fleet, fork):
    fleet.setup()
    process = fleet.script(
        f"""
import asyncio, ctypes, os, sys
from fairqueue._celery.publishing.threads import THREADS
from tests.support.waiting import wait_for

sys.setswitchinterval(1000)
send = lambda: asyncio.run(asyncio.wait_for(tasks.work.adelay("acme"), 30))
send()
# A thread that is waiting for the interpreter's lock at a bare fork would hang the child.
places = lambda: [frame.f_code.co_name for frame in sys._current_frames().values()]
wait_for(lambda: places().count("_serve") == THREADS)
pid = {fork}
send()
os._exit(pid and os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
"""
    )
    assert process.popen.wait(60) == 0, process.log
    assert fleet.queue().queued == 3
