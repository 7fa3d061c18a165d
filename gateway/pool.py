"""Things that are used by one task at a time, and the tasks that wait for them."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Hashable, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Generic, TypeVar

from ..api.options import PRIORITIES
from .line import Line, Ticket

T = TypeVar("T", bound=Hashable)
OnPosition = Callable[[int], None]


@dataclass(eq=False)
class _Waiter(Generic[T]):
    turn: asyncio.Future[T]
    on_position: OnPosition | None
    position: int = 0


class Pool(Generic[T]):
    """Members that are free, and the line of those who wait for one."""

    def __init__(self, members: Iterable[T] = ()) -> None:
        self.free = deque(members)
        self.members = set(self.free)
        self._line: Line[_Waiter[T]] = Line()

    @property
    def waiting(self) -> int:
        return len(self._line)

    @property
    def in_use(self) -> int:
        return len(self.members) - len(self.free)

    def add(self, member: T) -> None:
        self.members.add(member)
        self.release(member)

    def discard(self, member: T) -> None:
        """It may be in use. Then it is dropped when it is released."""
        self.members.discard(member)
        if member in self.free:
            self.free.remove(member)

    async def acquire(self, ticket: Ticket, on_position: OnPosition | None = None) -> T:
        """`on_position` hears the place in line, from 1, whenever it changes."""
        if self.free:
            return self.free.popleft()
        waiter: _Waiter[T] = _Waiter(asyncio.get_running_loop().create_future(), on_position)
        self._line.add(waiter, ticket)
        self._announce()
        try:
            return await waiter.turn
        except asyncio.CancelledError:
            if waiter.turn.cancelled():
                self._line.remove(waiter, ticket)
                self._announce()
            elif waiter.turn.exception() is None:
                self.release(waiter.turn.result())
            raise

    def release(self, member: T) -> None:
        if member not in self.members:
            return
        while self._line:
            if not (turn := self._line.pop().turn).cancelled():
                turn.set_result(member)
                self._announce()
                return
        self.free.append(member)

    def turn_away(self, error: Exception) -> None:
        """Raise this in all that are waiting."""
        while self._line:
            if not (turn := self._line.pop().turn).cancelled():
                turn.set_exception(error)

    def _announce(self) -> None:
        for position, waiter in enumerate(self._line, 1):
            if waiter.on_position and waiter.position != position:
                waiter.position = position
                waiter.on_position(position)


class Slots:
    """Lets a number of tasks in at a time. Each priority has that many, so that none waits here for a lower one."""

    def __init__(self, width: int) -> None:
        self._pools: dict[str, Pool[object]] = {name: Pool() for name in PRIORITIES}
        self.in_use = 0
        self.resize(width)

    @property
    def waiting(self) -> int:
        return sum(pool.waiting for pool in self._pools.values())

    def resize(self, width: int) -> None:
        self.width = width
        for pool in self._pools.values():
            while len(pool.members) < width:
                pool.add(object())
            while len(pool.members) > width:
                pool.discard(next(iter(pool.free or pool.members)))

    @asynccontextmanager
    async def take(self, ticket: Ticket, on_position: OnPosition) -> AsyncIterator[None]:
        pool, higher = self._pools[ticket.priority], PRIORITIES[: PRIORITIES.index(ticket.priority)]
        slot = await pool.acquire(
            ticket, lambda place: on_position(place + sum(self._pools[p].waiting for p in higher))
        )
        self.in_use += 1
        try:
            yield
        finally:
            self.in_use -= 1
            pool.release(slot)
