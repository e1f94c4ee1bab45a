"""The script that keeps the manual's table of evidence."""

from scripts.operator_table import PAGE, rewritten, table


def test_only_the_evidence_table_is_rewritten():
    page = "## Evidence\n\nWords.\n\n{}\n## Forms\n\n| Operator | 310P |\n| a | b |\n"
    assert rewritten(page.format("| Operator | 310P |\n| old | old |\n")) == page.format(table())
    assert PAGE.read_text(encoding="utf-8").count(table()) == 1
