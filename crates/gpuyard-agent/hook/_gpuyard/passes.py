"""Tells evaluation from training by the loader that a batch comes from.

One batch can't tell, since frameworks fetch ahead. So a whole pass over a loader counts as evaluation until the job is
seen to train on it, and then its time is taken back.
"""

from __future__ import annotations

from typing import Any


class Pass:
    def __init__(self) -> None:
        self.batches = 0
        self.is_over = self.is_training = self.has_gradients = False
        # What it has added to each word of the ring.
        self.added: dict[int, int] = {}

    def add(self, words: Any, index: int, nanoseconds: int) -> None:
        if not self.is_training:
            words[index] += nanoseconds
            self.added[index] = self.added.get(index, 0) + nanoseconds

    def turn_to_training(self, words: Any) -> None:
        self.is_training = True
        for index, nanoseconds in self.added.items():
            words[index] -= nanoseconds


class Passes:
    def __init__(self) -> None:
        # By the id of each live iterator.
        self.live: dict[int, Pass] = {}
        # It holds the time that a loader took to start, until the first batch is fetched.
        self.starting: Pass | None = None
        # Those that have given batches since the job last trained, and aren't known to be training's.
        self.undecided: list[Pass] = []
        self.has_trained = self.has_seen_gradients = False

    def start(self) -> Pass:
        self.starting = self.starting or Pass()
        return self.starting

    def fetch(self, iterator: int, has_gradients: bool) -> Pass:
        current = self.live.get(iterator)
        if current is None or current.is_over:
            current = self.live[iterator] = self.start()
        elif self.starting and current.is_training:
            # A loader with persistent workers starts its old iterator again.
            self.undecided.append(self.starting)
            self.starting.has_gradients = True
        self.starting = None
        if not current.is_training and current not in self.undecided:
            current.has_gradients = has_gradients
            self.has_seen_gradients |= has_gradients
            # A job that only ever evaluates must not grow this without end.
            self.undecided = [*self.undecided[-15:], current]
        return current

    def trained_on(self) -> list[Pass]:
        """Call when the job trains. Gives the passes that have now turned out to be training's."""
        undecided, self.undecided = self.undecided, []
        is_first, self.has_trained = not self.has_trained, True
        likely = [each for each in undecided if each.has_gradients or not self.has_seen_gradients]
        # A pass that has ended was evaluation, unless it was `next(iter(loader))`, or read the data in beforehand.
        found = [each for each in likely if not each.is_over or each.batches == 1]
        return found or (likely if is_first else [])
