"""The master's links to the workers of one route, and what each worker has said on its link."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

from cake_planner.errors import CakeError
from cake_planner.model.shape import ModelShape
from cake_planner.schema.master_status import WorkerStatus
from cake_planner.schema.topology import WorkerEntry
from cake_runtime.link.connection import MASTER_PATH, Link, LinkLost, dial
from cake_runtime.link.messages import BadFrame, DeviceReport, Message, WorkerReport
from cake_runtime.link.tls import Credentials
from cake_runtime.master.layout import check_report
from cake_runtime.master.weight_server import WeightServer
from cake_runtime.weights.adapters import ServedAdapter

_REDIAL_SECONDS = 0.25


@dataclass
class LinkedWorker:
    """One GPU of a worker, as one route sees it."""

    entry: WorkerEntry
    status: WorkerStatus
    connected: asyncio.Future[tuple[Link, WorkerReport]] = field(default_factory=asyncio.Future)
    loaded: asyncio.Event = field(default_factory=asyncio.Event)
    borrower: asyncio.Queue[Message] | None = None
    """The inbox of the next route, while that one uses this link too."""

    @classmethod
    def of(cls, entry: WorkerEntry) -> "LinkedWorker":
        status = WorkerStatus(
            name=entry.name,
            host=entry.host,
            description=entry.description,
            layers=",".join(map(str, entry.layers)),
            own=entry.own,
            backend=entry.backend,
            hostname=entry.hostname,
            os=entry.os,
            tflops=entry.tflops,
        )
        return cls(entry, status)

    @property
    def report(self) -> WorkerReport:
        return self.connected.result()[1]

    @property
    def link(self) -> Link:
        return self.connected.result()[0]

    def fail(self, error: CakeError | BadFrame) -> CakeError:
        """Shows the error in the status, and returns it under the worker's name."""
        reason = getattr(error, "reason", "BadFrame")
        self.status.state = "connecting" if reason == LinkLost.REASON else "failed"
        self.status.message = str(error)
        return CakeError(f"{self.entry.name}: {error}", reason)


class WorkerLinks:
    def __init__(
        self,
        workers: Sequence[WorkerEntry],
        shape: ModelShape,
        credentials: Credentials | None,
        weight_server: WeightServer | None,
        on_message: Callable[[LinkedWorker, Message], None],
        adapters: Sequence[ServedAdapter] = (),
    ) -> None:
        self._adapters = adapters
        self.members = {worker.name: LinkedWorker.of(worker) for worker in workers}
        self._shape = shape
        self._credentials = credentials
        self._weight_server = weight_server
        self._on_message = on_message
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def devices(self) -> dict[str, DeviceReport]:
        """The report of each GPU that has connected."""
        return {n: m.report.device for n, m in self.members.items() if m.connected.done()}

    async def connect(
        self, tasks: asyncio.TaskGroup, lender: "WorkerLinks | None" = None, redial: bool = True
    ) -> list[list[WorkerEntry]]:
        """Connects to every worker, and returns each one's GPUs. Each GPU has a link of its own.

        The links live in `tasks`, and losing one raises there. A worker takes only one link from a
        master, so those that `lender` has open are shared.
        """
        lent = {member.entry.host: member for member in lender.members.values()} if lender else {}

        def start(member: LinkedWorker) -> None:
            owner = lent.get(member.entry.host)
            job = self._borrow(member, owner) if owner else self._dial(member, redial)
            self._tasks.append(tasks.create_task(job))

        listed, workers = list(self.members.values()), []
        for member in listed:
            start(member)
        for member in listed:
            _, report = await asyncio.shield(member.connected)
            first = member.entry
            more = [
                replace(first, name=f"{first.name}/{n}", host=f"{first.host}/{n}", layers=())
                for n in range(1, report.cards)
            ]
            for card in more:
                self.members[card.name] = LinkedWorker.of(card)
                start(self.members[card.name])
            workers.append([first, *more])
        for member in self.members.values():
            await asyncio.shield(member.connected)
        await asyncio.gather(*(member.link.measure_delay() for member in self.members.values()))
        for member in self.members.values():
            member.status.link_seconds = member.link.delay_seconds
        return workers

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _dial(self, member: LinkedWorker, redial: bool) -> None:
        while True:
            try:
                async with dial(member.entry.host, MASTER_PATH, self._credentials) as link:
                    await self._receive(member, link)
            except (CakeError, BadFrame) as error:
                failure = member.fail(error)
                if member.connected.done() or not (redial and isinstance(error, LinkLost)):
                    raise failure from None
            await asyncio.sleep(_REDIAL_SECONDS)

    async def _borrow(self, member: LinkedWorker, owner: LinkedWorker) -> None:
        self._greet(member, owner.link, owner.report)
        owner.borrower = inbox = asyncio.Queue[Message]()
        try:
            while True:
                self._on_message(member, await inbox.get())
        except CakeError as error:
            raise member.fail(error) from None
        finally:
            owner.borrower = None

    async def _receive(self, member: LinkedWorker, link: Link) -> None:
        server, given = self._weight_server, (link, member.entry.name, self._adapters)
        async with server.session(*given) if server else nullcontext() as session:
            while True:
                message = await link.receive()
                if isinstance(message, WorkerReport) and not member.connected.done():
                    if session and message.shape is None:
                        session.offer()
                    self._greet(member, link, message)
                elif not (session and session.handle(message)):
                    self._on_message(member, message)
                    if member.borrower:
                        member.borrower.put_nowait(message)

    def _greet(self, member: LinkedWorker, link: Link, report: WorkerReport) -> None:
        check_report(report, self._shape)
        status, device = member.status, report.device
        status.device, status.message = device.product, ""
        status.memory_bytes = device.memory_bytes
        status.available_bytes = device.available_bytes
        status.backend = device.backend or status.backend
        status.hostname = device.hostname or status.hostname
        status.os = device.os or status.os
        member.connected.set_result((link, report))
