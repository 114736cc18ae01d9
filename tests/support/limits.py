"""The ways in which providers limit a rate. `take` says how long to wait, or 0 if the call may go."""

import math
import random
from collections import deque


class Bucket:
    """An allowance that refills evenly, up to a window's worth."""

    def __init__(self, per_second, window=1):
        self.rate, self.size = per_second, per_second * window
        self.left, self.at = self.size, None

    def take(self, now, amount=1):
        self.left = min(self.size, self.left + (now - (self.at or now)) * self.rate)
        self.at = now
        if self.left < amount:
            return (amount - self.left) / self.rate
        self.left -= amount
        return 0


class Fixed:
    """An allowance that starts anew with each window."""

    def __init__(self, per_second, window=1):
        self.size, self.window, self.number, self.used = per_second * window, window, None, 0

    def take(self, now, amount=1):
        if (number := math.floor(now / self.window)) != self.number:
            self.number, self.used = number, 0
        if self.used + amount > self.size:
            return (number + 1) * self.window - now
        self.used += amount
        return 0


class Sliding:
    """An allowance over the window that ends now."""

    def __init__(self, per_second, window=1):
        self.size, self.window, self.calls = per_second * window, window, deque()

    def take(self, now, amount=1):
        while self.calls and self.calls[0][0] <= now - self.window:
            self.calls.popleft()
        if sum(each for _, each in self.calls) + amount > self.size:
            return self.calls[0][0] + self.window - now
        self.calls.append((now, amount))
        return 0


class Random:
    """No limit at all, but a share of the calls is turned away."""

    def __init__(self, share, seed=1):
        self.share, self.luck = share, random.Random(seed)

    def take(self, now, amount=1):
        return 0.2 if self.luck.random() < self.share else 0
