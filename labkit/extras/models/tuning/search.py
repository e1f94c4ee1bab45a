"""Choose an option for each group, so that their harms add up to no more than a budget."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from labkit.extras.models.plans.plan import Choice


@dataclass(frozen=True)
class Option:
    choice: Choice | None  # None is float
    size: float  # bytes
    slowness: float  # tells apart options of one size
    kl: float


Menus = Mapping[str, Sequence[Option]]  # by group


def smallest(menus: Menus, budget: float) -> dict[str, Option]:
    """Return the options with the fewest bytes, and at those sizes the least harm."""
    return _knapsack(menus, budget, lambda option: option.size)


def fastest(menus: Menus, budget: float) -> dict[str, Option]:
    """Return the options with the fewest bytes, and at those sizes the most speed."""
    sized = smallest(menus, budget)
    alike = {g: [o for o in menus[g] if o.size == chosen.size] for g, chosen in sized.items()}
    return _knapsack(alike, budget, lambda option: option.slowness)


def total_kl(chosen: Mapping[str, Option]) -> float:
    return sum(option.kl for option in chosen.values())


def _knapsack(menus: Menus, budget: float, cost: Callable[[Option], float]) -> dict[str, Option]:
    """Greedy, so near the best and not proven to be it. If the budget is out of reach, the least
    harmful options."""
    chosen = {group: min(menu, key=lambda o: (cost(o), o.kl)) for group, menu in menus.items()}

    def gain(move: tuple[str, Option]) -> float:
        """Harm removed for each unit of cost. What goes past the budget counts for nothing."""
        now, then = chosen[move[0]], move[1]
        return min(now.kl - then.kl, excess) / (cost(then) - cost(now))

    while (excess := total_kl(chosen) - budget) > 0:
        moves = [
            (group, option)
            for group, now in chosen.items()
            for option in menus[group]
            if option.kl < now.kl and cost(option) > cost(now)
        ]
        if not moves:
            break
        group, option = max(moves, key=gain)
        chosen[group] = option
    # A late, large step may have made an earlier one needless.
    for group in sorted(chosen, key=lambda group: -cost(chosen[group])):
        room = chosen[group].kl + max(budget - total_kl(chosen), 0)
        chosen[group] = min(
            (o for o in menus[group] if o.kl <= room), key=lambda o: (cost(o), o.kl)
        )
    return chosen
