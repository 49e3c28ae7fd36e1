import datetime

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks

from conformal.encoding import MAX_LEVELS, Encoder
from conformal.errors import InputError


def encode(fitted, new=None):
    encoder = Encoder().fit(pd.DataFrame(fitted))
    return encoder.transform(pd.DataFrame(fitted if new is None else new))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_is_a_scikit_learn_transformer():
    estimator_checks.check_estimator(Encoder())
    estimator_checks.check_transformer_get_feature_names_out("Encoder", Encoder())
    estimator_checks.check_transformer_get_feature_names_out_pandas("Encoder", Encoder())
    estimator_checks.check_set_output_transform_pandas("Encoder", Encoder())


def test_numbers_pass_through_exactly():
    X = np.random.default_rng(0).normal(size=(20, 3)) * [1e-9, 1, 1e12]
    X[:, 1] = 7
    assert_array_equal(Encoder().fit_transform(X), X)
    assert_array_equal(Encoder().fit_transform(X.astype(object)), X)


def test_missing_values_get_the_median_and_an_indicator():
    expected = [[1, 0], [3, 1], [3, 0], [8, 0]]
    assert_array_equal(encode({"a": [1, np.nan, 3, 8]}), expected)
    assert_array_equal(encode({"a": pd.array([1, None, 3, 8], dtype="Int64")}), expected)
    assert_array_equal(encode({"a": ["1", "?", " 3", "8.0"]}), expected)


def test_a_missing_value_only_in_new_rows_is_filled():
    assert_array_equal(encode({"a": [1, 3, 8]}, {"a": [None, 2]}), [[3], [2]])


def test_booleans_with_missing_values():
    expected = [[1, 0], [0, 0], [1, 1], [1, 0]]
    for dtype in (object, "boolean"):
        assert_array_equal(
            encode({"a": pd.Series([True, False, None, True], dtype=dtype)}), expected
        )


@pytest.mark.parametrize("dtype", [object, "string", "category"])
def test_missing_text_leaves_other_columns_alone(dtype):
    text = pd.Series(["x", "x", pd.NA, "y", "y", "once"], dtype=dtype)
    out = encode({"t": text, "n": np.arange(6.0)})
    assert_array_equal(out.T, [[1, 1, 0, 0, 0, 0], [0, 0, 0, 1, 1, 0], np.arange(6)])


def test_an_unseen_category_has_no_indicator():
    assert_array_equal(encode({"t": list("aabbcc")}, {"t": ["z", "b"]}), [[0, 0, 0], [0, 1, 0]])


def test_an_unseen_category_is_neither_of_two():
    assert_array_equal(
        encode({"t": list("aabb")}, {"t": ["a", "b", "z", None]}).T, [[1, 0, 0.5, 0.5]]
    )


def test_numbered_categories_survive_a_change_of_dtype():
    fitted = {"t": pd.Categorical([1, 1, 2, 2, 3, 3])}
    assert_array_equal(encode(fitted, {"t": [2.0, np.nan]}), [[0, 1, 0], [0, 0, 0]])


def test_levels_are_bounded():
    assert encode({"t": [f"v{i % 100}" for i in range(500)]}).shape == (500, MAX_LEVELS)


def test_identifiers_are_dropped_but_other_distinct_integers_are_kept():
    rows = np.random.default_rng(0).permutation(30)
    frame = pd.DataFrame({"name": [f"p{i}" for i in rows], "customerId": rows, "day": rows})
    frame["shop_id"] = frame["day"] % 3
    assert Encoder().fit(frame).dropped_ == ["name", "customerId"]
    assert_array_equal(encode(frame[["name"]]), np.zeros((30, 1)))


def test_every_spelling_of_a_date_agrees():
    dates = pd.Series(pd.date_range("2020-01-06", periods=40, freq="20D"))
    out = encode({"d": dates})
    assert out.shape == (40, 4)
    assert_array_equal(out[:, 3], dates.dt.day_of_week)
    assert out[0, 0] == (datetime.date(2020, 1, 6) - datetime.date(1970, 1, 1)).days
    for other in (dates.astype(str), dates.dt.date, dates.dt.strftime("%d %b %Y")):
        assert_allclose(encode({"d": other}), out)
        assert_allclose(encode({"d": dates}, {"d": other}), out)
    assert np.isfinite(encode({"d": dates.where(dates.index != 3)})).all()


def test_columns_match_by_name_and_rows_are_independent():
    frame = pd.DataFrame({"a": [1.0, np.nan, 4, 5], "t": list("xxyy")})
    encoder = Encoder().fit(frame)
    expected = encoder.transform(frame)
    assert_array_equal(encoder.transform(frame[["t", "a"]].assign(extra=0)), expected)
    assert_array_equal(np.vstack([encoder.transform(frame[i : i + 1]) for i in range(4)]), expected)
    assert_array_equal(Encoder().fit(frame[::-1]).transform(frame), expected)
    with pytest.raises(InputError, match=r"lack the columns \['t'\]"):
        encoder.transform(frame[["a"]])


def test_bad_cells_are_refused_by_row():
    with pytest.raises(InputError, match="'a' holds 'inf' in row 1"):
        encode({"a": [1, np.inf]})
    with pytest.raises(InputError, match="'-inf' in row 0"):
        encode({"a": [1, 2]}, {"a": [-np.inf]})
    with pytest.raises(InputError, match="'1O' in row 20"):
        encode({"a": [*map(str, range(20)), "1O"]})
    with pytest.raises(InputError, match="'soon' in row 0"):
        encode({"d": ["2020-01-01", "2020-01-02"]}, {"d": ["soon"]})


def make_mixed_frame():
    return pd.DataFrame(
        {
            "size": [1.5, np.nan, 4, 5, 2, 3],
            "town": ["a", "a", "b", "b", None, None],
            "town_a": list("xxxxyy"),
            "town_b": np.arange(6.0),
            "at": ["01:00", "05:00", "09:00", "13:00", "17:00", "23:00"],
            "email": list("uvwxyz"),
        }
    )


def test_feature_names_describe_the_output_columns_and_are_distinct():
    encoder = Encoder().set_output(transform="pandas")
    encoded = encoder.fit_transform(make_mixed_frame())
    assert list(encoded) == [
        *("size", "size_missing", "town_missing", "town_a", "town_b", "town_a_x", "town_b_2"),
        *("at", "at_day_sin", "at_day_cos"),
    ]
    assert_array_equal(encoded["town_b"], [0, 0, 1, 1, 0, 0])
    assert_array_equal(encoded["size_missing"], [0, 1, 0, 0, 0, 0])
    assert list(encoder.fit(np.eye(2)).get_feature_names_out()) == ["x0", "x1"]
    assert list(encoder.fit_transform(make_mixed_frame()[["email"]])) == ["constant"]


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_set_output_in_a_pipeline_keeps_the_predictions(library):
    frame_type = pytest.importorskip(library).DataFrame
    X, y = make_mixed_frame(), np.arange(6.0)
    pipeline = make_pipeline(Encoder(), StandardScaler(), Ridge())
    expected = pipeline.fit(X, y).predict(X)
    assert_allclose(pipeline.set_output(transform=library).fit(X, y).predict(X), expected)
    assert isinstance(pipeline[:-1].transform(X), frame_type)
