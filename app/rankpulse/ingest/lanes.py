"""The queues in which requests wait for the writer, and who is let into them.

Each world has its own queue, called a lane, and a batch takes a request from each lane in turn. A
job that floods the server then holds up only itself. A world has a second lane for the few requests
on which a verdict depends: those with a death, and those of hosts that were hurried because they
have a suspect. They do not wait behind the world's other requests.
"""

from __future__ import annotations

import math
import random
from collections import deque
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")

# The bytes of requests that may wait in one lane, and in all lanes together.
MAX_LANE_BYTES, MAX_QUEUED_BYTES = 16 << 20, 48 << 20
# How long a request may wait. It is well within the 5 s after which an agent gives up on it.
MAX_WAIT_SECONDS = 2.0
# The seconds that a 429 tells its sender to wait. With the most, and an agent's jitter, it is still
# back within `RETURN_SECONDS`, before which it cannot be taken for silent.
RETRY_AFTER, LONGEST_RETRY_AFTER = 2, 10
_LONGEST_IF_URGENT = 5  # A witness goes on trying for only 20 s after its last rank has ended.
# Within those limits, a lane's retries are this many a second. Refusing them could fill the core.
_RETRIES_A_SECOND = 200


class Key(NamedTuple):
    """Names a lane."""

    world: int
    is_urgent: bool = False


class _Lane(Generic[T]):
    def __init__(self) -> None:
        self.requests: deque[tuple[float, int, T]] = deque()  # With when each came, and its size.
        self.size = 0
        self.retries_until = 0.0  # When the last sender that it refused is to come back.


class Lanes(Generic[T]):
    """The lanes that hold any request. Times are monotonic. The caller keeps threads apart."""

    def __init__(self) -> None:
        self._lanes: dict[Key, _Lane[T]] = {}
        self.size = 0  # The bytes in all of them.

    def __bool__(self) -> bool:
        return bool(self._lanes)

    def has_room(self, key: Key, size: int, now: float) -> bool:
        """Whether a request of `size` bytes may join a lane.

        An empty lane has room up to twice the limit for all, so that floods do not shut it out.
        """
        if (lane := self._lanes.get(key)) is None:
            return self.size <= 2 * MAX_QUEUED_BYTES
        fits = lane.size + size <= MAX_LANE_BYTES and self.size + size <= MAX_QUEUED_BYTES
        return fits and now - lane.requests[0][0] <= MAX_WAIT_SECONDS

    def retry_after(self, key: Key, now: float) -> int:
        """Return the seconds that one more sender must wait, whom a lane has refused."""
        if (lane := self._lanes.get(key)) is None:
            return RETRY_AFTER
        seconds = max(RETRY_AFTER, lane.retries_until + 1 / _RETRIES_A_SECOND - now)
        longest = _LONGEST_IF_URGENT if key.is_urgent else LONGEST_RETRY_AFTER
        if seconds > longest:  # All turns are taken. At least they do not come back together.
            return random.randint(RETRY_AFTER, longest)
        lane.retries_until = now + seconds
        return math.floor(seconds)

    def add(self, key: Key, size: int, now: float, request: T) -> None:
        lane = self._lanes.get(key) or self._lanes.setdefault(key, _Lane())
        lane.requests.append((now, size, request))
        lane.size += size
        self.size += size

    def take(self, enough: int) -> list[T]:
        """Remove and return a request from each lane in turn, until they have `enough` bytes."""
        batch, goal = [], self.size - enough
        while self._lanes and self.size > goal:
            lane = self._lanes.pop(key := next(iter(self._lanes)))
            _, size, request = lane.requests.popleft()
            batch.append(request)
            lane.size -= size
            self.size -= size
            if lane.requests:
                self._lanes[key] = lane
        return batch
