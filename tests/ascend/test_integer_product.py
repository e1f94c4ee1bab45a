"""Which route the integer product takes, on made-up machines with a made-up clock."""

import itertools
from functools import cache

import pytest
import torch

from labkit.ascend import cube as integer

FAST, FLOAT, SLOW, STALL = 1, 4, 100, 1000  # ticks for one product


def exact(a, b):
    return a.int() @ b.int()


class Machine:
    """Each route moves the clock on by its next cost, and signs the log."""

    def __init__(self):
        self.now, self.log = 0, []
        self.int_mm = exact
        self.costs = {"int_mm": itertools.repeat(FAST), "float": itertools.repeat(FLOAT)}

    def run(self, route, a, b):
        self.now += next(self.costs[route])
        self.log.append(route)
        return self.int_mm(a, b) if route == "int_mm" else exact(a, b)

    def route(self):
        a = torch.full((2, 3), -128, dtype=torch.int8)
        assert integer.integer_product(a, a.T).tolist() == [[49152, 49152]] * 2
        return self.log[-1]


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    monkeypatch.setattr(integer, "perf_counter", lambda: machine.now)
    monkeypatch.setattr(torch, "_int_mm", lambda a, b: machine.run("int_mm", a, b))
    monkeypatch.setattr(integer, "_float_product", lambda a, b: machine.run("float", a, b))
    monkeypatch.setattr(integer, "_int_mm_wins", cache(integer._int_mm_wins.__wrapped__))
    return machine


@pytest.mark.parametrize(
    ("int_mm_costs", "float_costs", "route"),
    [
        ([FAST], [FLOAT], "int_mm"),
        ([SLOW], [FLOAT], "float"),
        ([0], [0], "float"),  # a clock too coarse to tell
        ([STALL, STALL, STALL, FAST, STALL], [FLOAT], "int_mm"),
        ([SLOW], [STALL, STALL, STALL, FLOAT, STALL], "float"),
    ],
)
def test_the_faster_route_is_taken_even_if_most_runs_stall(
    machine, int_mm_costs, float_costs, route
):
    machine.costs = {"int_mm": itertools.cycle(int_mm_costs), "float": itertools.cycle(float_costs)}
    assert machine.route() == route


def test_a_fast_int_mm_that_saturates_is_not_taken(machine):
    machine.int_mm = lambda a, b: exact(a, b).clamp(max=2**15 - 1)
    assert machine.route() == "float"


def test_an_int_mm_that_raises_is_not_taken_and_the_threads_come_back(machine, monkeypatch):
    def refuse(a, b):
        raise RuntimeError("could not create a primitive")

    counts = []
    monkeypatch.setattr(torch, "get_num_threads", lambda: 7)
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    machine.int_mm = refuse
    assert machine.route() == "float"
    assert counts == [1, 7]


def test_the_choice_is_measured_once(machine):
    machine.route()
    machine.log.clear()
    machine.route()
    assert machine.log == ["int_mm"]


def test_the_choice_follows_the_onednn_switch(machine, monkeypatch):
    for enabled, cost, route in (
        (True, FAST, "int_mm"),
        (False, SLOW, "float"),
        (True, FAST, "int_mm"),
    ):
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", enabled)
        machine.costs["int_mm"] = itertools.repeat(cost)
        assert machine.route() == route


def test_the_float32_route_is_exact_past_2_to_the_24(monkeypatch):
    monkeypatch.setattr(integer, "uses_int_mm", lambda: False)
    a = torch.full((2, 2051), 127, dtype=torch.int8)
    assert integer.integer_product(a, a.T).unique().tolist() == [2051 * 127 * 127]
