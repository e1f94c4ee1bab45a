import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import labkit
from labkit import LabError, Quantizer
from tests.support.studies import view

OPERANDS = ("query", "key", "probability", "value")


def operands(heads=4, key_heads=2, queries=12, keys=12):
    random = torch.Generator().manual_seed(0)
    shapes = {
        "query": (heads, queries, 8),
        "key": (key_heads, keys, 8),
        "value": (key_heads, keys, 6),
    }
    return {name: torch.randn(shape, generator=random) for name, shape in shapes.items()}


def integers(x, bits, axis):
    scale = np.abs(x).max(axis, keepdims=True) / (2 ** (bits - 1) - 1)
    return np.rint(x / scale) * scale


def numpy_attention(given, quantized):
    """Causal. Queries have 5 bits per token, keys 4 per channel, and the others 6 per row."""
    query, key, value = (tensor.double().numpy() for tensor in given.values())
    if "query" in quantized:
        query = integers(query, 5, -1)
    if "key" in quantized:
        key = integers(key, 4, -2)
    if "value" in quantized:
        value = integers(value, 6, -1)
    key, value = (np.repeat(each, len(query) // len(each), 0) for each in (key, value))
    weights = np.exp(np.einsum("hqd,hkd->hqk", query, key) / np.sqrt(8))
    weights = np.tril(weights, key.shape[1] - query.shape[1])
    weights /= weights.sum(-1, keepdims=True)
    return (integers(weights, 6, -1) if "probability" in quantized else weights) @ value


QUANTIZERS = {
    "query_quantizer": Quantizer("int", bits=5),
    "key_quantizer": Quantizer("int", bits=4, granularity="channel"),
    "probability_quantizer": Quantizer("int", bits=6),
    "value_quantizer": Quantizer("int", bits=6),
}


def decibels(signal, noise, axis=None):
    return 10 * np.log10((signal**2).sum(axis) / (noise**2).sum(axis))


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("queries", [12, 3, 1])
def test_the_exact_output_is_torchs_and_fewer_queries_are_the_last_tokens(causal, queries):
    given = operands()
    expected = scaled_dot_product_attention(
        *(tensor.double() for tensor in given.values()), is_causal=causal, enable_gqa=True
    )
    given["query"] = given["query"][:, -queries:]
    exact = view("attention", **given, causal=causal).compute().tensors["exact"]
    torch.testing.assert_close(exact, expected[:, -queries:], rtol=0, atol=1e-13)


@pytest.mark.parametrize("queries", [12, 3])
def test_the_terms_and_the_tables_are_numpys(queries):
    given = operands(queries=queries)
    result = view("attention", **given, **QUANTIZERS).compute()
    steps = [numpy_attention(given, OPERANDS[:count]) for count in range(5)]
    exact, error, tensors = steps[0], steps[-1] - steps[0], result.tensors
    np.testing.assert_allclose(tensors["output"], steps[-1], atol=1e-5)
    for at, (operand, term) in enumerate(zip(OPERANDS, np.diff(steps, axis=0), strict=True)):
        np.testing.assert_allclose(tensors[f"{operand}_error"], term, atol=1e-5)
        share = (term * error).sum() / (error**2).sum()
        assert result.numbers[f"{operand}_share"] == pytest.approx(share, abs=1e-4)
        assert result.budget.sqnr_db[at] == pytest.approx(decibels(exact, term), abs=1e-3)
    total = sum(tensors[f"{operand}_error"] for operand in OPERANDS)
    torch.testing.assert_close(total, tensors["output"] - tensors["exact"], rtol=0, atol=1e-14)
    assert result.sqnr_db == pytest.approx(decibels(exact, error), abs=1e-3)
    np.testing.assert_allclose(result.tokens.sqnr_db, decibels(exact, error, (0, 2)), atol=1e-3)
    np.testing.assert_allclose(result.heads.sqnr_db, decibels(exact, error, (1, 2)), atol=1e-3)
    key = given["key"].double().numpy()
    np.testing.assert_allclose(
        tensors["key_codes"] * tensors["key_scale"], integers(key, 4, -2), atol=1e-6
    )
    largest = np.abs(integers(key, 4, -2) - key).max((0, 1))
    np.testing.assert_allclose(result.key_channels.largest_error, largest, atol=1e-6)


def test_one_quantizer_leaves_the_other_operands_as_they_are():
    given = operands()
    result = view("attention", **given, key_quantizer=QUANTIZERS["key_quantizer"]).compute()
    np.testing.assert_allclose(result.tensors["output"], numpy_attention(given, ["key"]), atol=1e-5)
    assert result.budget.share == pytest.approx([0, 1, 0, 0])
    assert "plain arithmetic" in result.origin


def test_picking_custom_starts_from_the_recipe_on_screen():
    found = view("attention", recipe="fp8")
    before = found.compute().sqnr_db
    found.update(recipe="custom")
    assert found.compute().sqnr_db == before
    found.update(recipe="int8")
    found.update(value_quantizer=Quantizer("nf4"))
    assert found.compute().budget.share == pytest.approx([0, 0, 0, 1])


def test_a_function_on_the_probabilities_cannot_reveal_later_tokens():
    zeros, value = torch.zeros(2, 1), torch.tensor([[4.0], [8.0]])
    given = {"query": zeros, "key": zeros, "value": value}
    result = view("attention", **given, probability_quantizer=lambda p: p + 0.25).compute()
    assert result.tensors["exact"].flatten().tolist() == [4, 6]
    assert result.tensors["output"].flatten().tolist() == [1.25 * 4, 0.75 * 12]
    np.testing.assert_array_equal(result.probabilities.peaks, [[0.25, 0], [0.25, 0.25]])


def test_a_functions_fault_names_it_and_its_operand():
    def halve(x):
        return x[::2]

    with pytest.raises(LabError, match=r"value_quantizer.*halve.*same shape"):
        labkit.explore("attention", value_quantizer=halve)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"value": None}, "needs value too"),
        ({"query": torch.ones(8)}, r"must be \[heads, T, D\] or \[T, D\]"),
        ({"query": torch.ones(2, 4, 12, 8)}, r"as in query\[0\]"),
        ({"query": torch.ones(4, 12, 7)}, "the same D"),
        ({"value": torch.ones(2, 11, 6)}, "the same heads and T"),
        ({"query": torch.ones(3, 12, 8)}, "a multiple of the key's"),
        ({"query": torch.ones(4, 13, 8)}, "causal=False"),
        ({"key": torch.full((2, 12, 8), torch.nan)}, "key holds 192 NaN"),
        (operands(1, 1, 4097, 4096), "16,777,216 for a head"),
        (operands(9, 1, 4096, 4096), "134,217,728 in all"),
        (operands(1025, 1, 1, 1), "1,024 heads"),
    ],
)
def test_bad_input_is_refused_with_its_cause(changes, message):
    with pytest.raises(LabError, match=message):
        view("attention", **operands() | changes).compute()


def test_a_long_sequence_waits_for_the_run_button():
    assert view("attention", data="normal", tokens=4096).waits_for_run
    assert not view("attention", data="normal", tokens=1024).waits_for_run
