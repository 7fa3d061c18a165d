"""Things that are used by one task at a time, handed out in order of arrival."""

import asyncio
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)
OnPosition = Callable[[int], None]


class Pool(Generic[T]):
    """Members that are free, and the line of those who wait for one."""

    def __init__(self, members: Iterable[T] = ()) -> None:
        self._free = deque(members)
        self.members = set(self._free)
        self._line: deque[tuple[asyncio.Future[T], OnPosition | None]] = deque()

    @property
    def waiting(self) -> int:
        return len(self._line)

    @property
    def in_use(self) -> int:
        return len(self.members) - len(self._free)

    def add(self, member: T) -> None:
        self.members.add(member)
        self.release(member)

    def discard(self, member: T) -> None:
        """It may be in use. Then it is dropped when it is released."""
        self.members.discard(member)
        if member in self._free:
            self._free.remove(member)

    async def acquire(self, on_position: OnPosition | None = None, first: bool = False) -> T:
        """`on_position` hears the place in line, from 1, whenever it changes. `first` is for a second try."""
        if self._free:
            return self._free.popleft()
        turn: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        place = 0 if first else len(self._line)
        self._line.insert(place, (turn, on_position))
        self._announce(place)
        try:
            return await turn
        except asyncio.CancelledError:
            if (turn, on_position) in self._line:
                place = self._line.index((turn, on_position))
                del self._line[place]
                self._announce(place)
            elif not turn.cancelled() and turn.exception() is None:
                self.release(turn.result())
            raise

    def release(self, member: T) -> None:
        if member not in self.members:
            return
        while self._line:
            turn, _ = self._line.popleft()
            if not turn.cancelled():
                turn.set_result(member)
                self._announce(0)
                return
        self._free.append(member)

    def turn_away(self, error: Exception) -> None:
        """Raise this in all that are waiting."""
        while self._line:
            if not (turn := self._line.popleft()[0]).cancelled():
                turn.set_exception(error)

    def _announce(self, start: int) -> None:
        for place, (_, on_position) in enumerate(self._line):
            if on_position and place >= start:
                on_position(place + 1)
