"""Print the rows of the table of schemes in docs/serving.md."""

from labkit.quant.server_rules import METHODS, Method


def row(method: Method) -> str:
    offers = "dense" in method.layers, "routed expert" in method.layers, method.chain is not None
    cells = [f"`{method.tag}`", method.source, ", ".join(method.families)]
    return f"| {' | '.join([*cells, *('yes' if offer else '' for offer in offers)])} |"


def rows() -> str:
    return "\n".join(map(row, METHODS))


if __name__ == "__main__":
    print(rows())
