"""Finds the smallest input on which some code is wrong.

An input is built from a few knobs, such as the stride or the batch size. Each knob lists its
values with the simplest first, and an input is as large as the number of clicks that it is away
from the simplest.
"""

import itertools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

Knobs: TypeAlias = Mapping[str, Sequence[Any]]
Settings: TypeAlias = dict[str, Any]  # one value for each knob
Clicks: TypeAlias = tuple[int, ...]  # where each of those values stands in its list

EXHAUSTIVE_CLICKS = 2
RANDOM_TRIES = 300


def smallest(knobs: Knobs, fault: Callable[[Settings], Any]) -> Any:
    """What `fault` returns for the smallest settings where that is not None, or else None."""

    def fault_at(clicks: Clicks) -> Any:
        return fault({name: knobs[name][click] for name, click in zip(knobs, clicks, strict=True)})

    for clicks in _small_then_random([len(values) for values in knobs.values()]):
        if (found := fault_at(clicks)) is not None:
            return _shrink(clicks, found, fault_at)
    return None


def _small_then_random(lengths: Sequence[int]) -> Iterator[Clicks]:
    knobs = range(len(lengths))
    for total in range(EXHAUSTIVE_CLICKS + 1):
        for turned in itertools.combinations_with_replacement(knobs, total):
            clicks = tuple(turned.count(knob) for knob in knobs)
            if all(click < length for click, length in zip(clicks, lengths, strict=True)):
                yield clicks
    chance = random.Random(0)
    for _ in range(RANDOM_TRIES):
        yield tuple(chance.randrange(length) for length in lengths)


def _shrink(clicks: Clicks, found: Any, fault_at: Callable[[Clicks], Any]) -> Any:
    """Turn knobs back for as long as the fault stays."""
    for simpler in _simpler(clicks):
        if (still := fault_at(simpler)) is not None:
            return _shrink(simpler, still, fault_at)
    return found


def _simpler(clicks: Clicks) -> Iterator[Clicks]:
    """One knob turned back by any amount, then two by one click: some only move together."""
    turned = [knob for knob, click in enumerate(clicks) if click]
    for knob in turned:
        for lower in range(clicks[knob]):
            yield (*clicks[:knob], lower, *clicks[knob + 1 :])
    for pair in itertools.combinations(turned, 2):
        yield tuple(click - (knob in pair) for knob, click in enumerate(clicks))
