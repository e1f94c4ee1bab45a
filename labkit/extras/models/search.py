"""Choose an option for each fused group, so that the estimated KL stays within a budget."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from labkit.quant.layer_config import LayerConfig


@dataclass(frozen=True)
class Option:
    """One way to treat a fused group, with what it costs and its estimated KL."""

    choice: LayerConfig | None  # None is float
    size: float  # bytes
    weight_only: float  # the group's share of the weights, if this multiplies them in 16 bits
    kl: float


Menus = Mapping[str, Sequence[Option]]  # by group
Chosen = dict[str, Option]  # by group


def total_kl(chosen: Chosen) -> float:
    """Return the sum of the options' estimated KL."""
    return sum(option.kl for option in chosen.values())


def limited(menus: Menus, share: float) -> Menus:
    """Keep weight-only options in at most this share of the weights, where they help the most."""

    def gain(group: str, option: Option) -> float:
        """Harm removed for each weight, against the best other option that is no larger."""
        rivals = (o.kl for o in menus[group] if not o.weight_only and o.size <= option.size)
        return (min(rivals, default=float("inf")) - option.kl) / option.weight_only

    offers = [(group, o) for group, menu in menus.items() for o in menu if o.weight_only]
    kept, left = set(), share + 1e-9  # shares that add up to 1 may pass it by a rounding error
    for group, option in sorted(offers, key=lambda offer: -gain(*offer)):
        if option.weight_only <= left:
            kept.add(group)
            left -= option.weight_only
    return {g: [o for o in menu if g in kept or not o.weight_only] for g, menu in menus.items()}


def eight_bit(menus: Menus) -> Chosen:
    """Return each group's least harmful 8-bit option, or float where it has none."""

    def rank(option: Option) -> tuple[bool, bool, float]:
        return bool(option.choice and option.choice.bits < 8), not option.choice, option.kl

    return {group: min(menu, key=rank) for group, menu in menus.items()}


def smallest(menus: Menus, budget: float) -> Chosen:
    """Return the options with the fewest bytes, and at those sizes the least harm."""
    return _knapsack(menus, budget, lambda option: option.size)


def fastest(menus: Menus, sized: Chosen, budget: float) -> Chosen:
    """Return options of the same sizes as `sized`, with as few weight-only ones as will do."""
    alike = {g: [o for o in menus[g] if o.size == chosen.size] for g, chosen in sized.items()}
    return _knapsack(alike, budget, lambda option: option.weight_only)


def _knapsack(menus: Menus, budget: float, cost: Callable[[Option], float]) -> Chosen:
    """Return cheap options within the budget, or the least harmful if it is out of reach.

    It is greedy, so near the best and not proven to be it.
    """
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
