"""How a worker tells the benchmark when something happened. All processes of a machine share the monotonic clock."""

import time

import redis

_PATIENCE = 600


class Stamps:
    def __init__(self, broker):
        self._redis = redis.Redis.from_url(broker, socket_timeout=_PATIENCE + 10)

    def stamp(self, key="stamps"):
        self._redis.rpush(key, time.monotonic())

    def last_of(self, count=1, key="stamps"):
        """Wait for this many stamps, and return the latest."""
        times = []
        while len(times) < count:
            if not (popped := self._redis.blpop(key, _PATIENCE)):
                raise TimeoutError(f"Only {len(times)} of {count} flows ended. The worker's log is above.")
            times.append(float(popped[1]))
        return max(times)
