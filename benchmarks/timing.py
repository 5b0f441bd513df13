"""Timing and graph capture for all the benchmarks."""

import statistics
import time
from itertools import pairwise

import torch

import opbuild


def stopwatch(call, repeats=1):
    """The seconds from an idle device until a call's result is ready, as a mean of `repeats`."""
    synchronize = opbuild.get_accelerator().synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    synchronize()
    return (time.perf_counter() - start) / repeats


def host_seconds(call, repeats=200):
    """The seconds that the host spends on a call, without waiting for the device."""
    opbuild.get_accelerator().synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def take_turns(calls, rounds=3, seconds=0.0, watch=stopwatch):
    """Each call's list of times, from at least so many rounds and so many seconds.

    The calls take turns, so that a busy moment costs them alike.
    """
    times, end = [[] for _ in calls], time.perf_counter() + seconds
    while len(times[0]) < rounds or time.perf_counter() < end:
        for call, spans in zip(calls, times, strict=True):
            spans.append(watch(call))
    return times


def median_seconds(call, rounds=3, seconds=0.0, watch=stopwatch):
    return statistics.median(take_turns([call], rounds, seconds, watch)[0])


def graphed(call, count=1):
    """The replay of a CUDA graph of `count` calls."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()
        graph.capture_begin()
        for _ in range(count):
            call()
        graph.capture_end()
    torch.cuda.synchronize()
    return graph.replay


def device_us(call, milliseconds=20.0):
    """Median device time of a call, from five replays of a graph, taking about this long in all."""

    def replay_us(count, replays):
        replay = graphed(call, count)
        events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
        for event in events:
            replay()
            event.record()
        torch.cuda.synchronize()
        return statistics.median(a.elapsed_time(b) for a, b in pairwise(events)) * 1000 / count

    count = milliseconds * 1000 / 5 / replay_us(2, 1)
    return replay_us(max(1, min(200, int(count))), 5)
