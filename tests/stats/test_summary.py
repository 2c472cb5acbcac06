from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from hapi_probe.stats.fingerprint import fingerprint
from hapi_probe.stats.summary import bin_edges, digest, merge_digests

pytestmark = pytest.mark.fast

DTYPES = st.sampled_from(["float16", "float32", "float64", "int64", "int8", "uint8", "bool"])
RANDOM = np.random.default_rng(0)


@given(arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, min_side=0)))
def test_any_array_has_an_exact_summary_and_a_histogram_of_its_finite_values(array):
    summary, counts, _ = digest(array)
    finite = array[np.isfinite(array)].astype("float64")
    edges = bin_edges(summary.min, summary.max)
    assert (summary.count, summary.nonfinite) == (array.size, array.size - finite.size)
    assert len(edges) == 65 and np.isfinite(edges).all() and (edges[1:] > edges[:-1]).all()
    assert counts.tolist() == np.histogram(finite, edges)[0].tolist()
    assert counts.sum() == finite.size
    if finite.size:
        scale = Fraction(np.abs(finite).max()) or 1
        exact = [Fraction(value) / scale for value in finite]
        mean = sum(exact) / len(exact)
        std = float(sum((value - mean) ** 2 for value in exact) / len(exact)) ** 0.5
        found = [float(Fraction(value) / scale) for value in summary[3:6]]
        assert found == pytest.approx([mean, sum(map(abs, exact)) / len(exact), std], abs=1e-9)
        assert (summary.min, summary.max) == (finite.min(), finite.max())
        assert summary.zero_share == (array == 0).mean()


def test_a_small_spread_far_from_zero_is_not_lost():
    values = (1e6 + RANDOM.normal(size=300_000)).astype("float32")
    assert digest(values).summary.std == pytest.approx(values.astype("float64").std(), rel=1e-9)


def test_a_large_tensors_histogram_samples_every_channel():
    values = RANDOM.normal(size=(4096, 64)) + np.arange(64) % 16 * 10
    counts = digest(values).histogram
    assert counts.sum() == values.size
    assert np.abs(counts - np.histogram(values, 64)[0]).sum() < 0.05 * values.size


@pytest.mark.parametrize(("axis", "others"), [(1, (0, 2)), (-1, (0, 1))])
def test_activity_is_each_units_share_of_active_values(axis, others):
    values = RANDOM.normal(size=(5, 3, 7)) * 2
    np.testing.assert_allclose(digest(values, "ReLU", axis).active, (values > 0).mean(others), 1e-6)
    saturating = np.abs(np.tanh(values)) < 0.99
    np.testing.assert_allclose(
        digest(np.tanh(values), "Tanh", axis).active, saturating.mean(others), 1e-6
    )
    assert digest(values, "Linear", axis).active is None


def test_merged_digests_are_those_of_the_joined_values():
    parts = [RANDOM.normal(size=900), np.array([]), np.array([np.nan]), np.zeros(50)]
    parts.append(RANDOM.normal(3, 2, size=2000))
    merged, joined = merge_digests([*map(digest, parts)]), digest(np.concatenate(parts))
    np.testing.assert_allclose(merged.summary, joined.summary, rtol=1e-12)
    assert merged.histogram.sum() == joined.histogram.sum()
    assert np.abs(merged.histogram.cumsum() - joined.histogram.cumsum()).max() < 30


def test_a_fingerprint_notices_one_value_and_the_order():
    values = RANDOM.normal(size=(50, 1000)).astype("float32")
    nudged = values.copy()
    nudged[17, 3] += 0.01
    prints = [fingerprint(v) for v in (values, nudged, values[::-1], values[:, ::-1])]
    assert len({projection for projection, _ in prints}) == 4
    assert fingerprint(values.copy()) == prints[0]
    assert prints[0][1] == pytest.approx(np.linalg.norm(values))
