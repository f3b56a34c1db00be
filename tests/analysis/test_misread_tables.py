"""Tables that could be read wrongly without a word. Each gives the numbers that were written, or asks."""

import io
import unicodedata
import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import condensation as c
from condensation import DataError, read_data

VALUES = np.random.default_rng(0).standard_normal((12, 3)).round(3)


def saved(folder, text, name="t.csv"):
    (folder / name).write_text(text, encoding="utf-8")
    return folder / name


def with_ids(ids, delimiter=",", header=True):
    return pd.DataFrame(VALUES, pd.Index(ids, name="id"), ["a", "b", "y"]).to_csv(sep=delimiter, header=header)


def numbers_of(data):
    return np.hstack([data.x, data.y])


@pytest.mark.parametrize("delimiter", [",", ";", "\t", " "])
@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize(
    "ids",
    [[f"#{1001 + k}" for k in range(12)], [f"n{k}" if k % 3 else f"#{k}" for k in range(12)], ["red", "#ff00a0"] * 6],
    ids=["all", "some", "colours"],
)
def test_a_first_cell_that_begins_with_a_hash_keeps_its_row(tmp_path, ids, delimiter, header):
    path = saved(tmp_path, "# Made on Monday, 3 May\n" + with_ids(ids, delimiter, header))
    assert numbers_of(read_data(path, exclude=0)) == pytest.approx(VALUES)


@pytest.mark.parametrize("ids", [list(range(12)), [f"site{k}" for k in range(12)]], ids=["numbers", "words"])
def test_a_row_that_was_commented_out_is_left_out_with_a_note(tmp_path, ids):
    data = read_data(saved(tmp_path, with_ids([*ids[:4], f"#{ids[4]}", *ids[5:]])), exclude="id")
    assert numbers_of(data) == pytest.approx(np.delete(VALUES, 4, axis=0))
    assert "first line 6" in data.notes[0]


@pytest.mark.parametrize("line", ["#total,55.5,66.6,1", "#NA,1,2,3", "#AB1004,1,2,3", "#outlier 4,1,2,999"])
@pytest.mark.parametrize("ids", [list(range(12)), [f"XY{1000 + k}" for k in range(12)]], ids=["numbers", "codes"])
def test_a_comment_with_a_rows_cells_stays_one_and_is_counted(tmp_path, line, ids):
    data = read_data(saved(tmp_path, with_ids(ids) + line), exclude="id")
    assert numbers_of(data) == pytest.approx(VALUES)
    assert "a comment of 1 line with a row's cells" in data.notes[1]


def test_two_comments_with_a_rows_cells_stay_comments(tmp_path):
    path = saved(tmp_path, with_ids(list("abcdefghijkl")) + "#mean,1,2,3\n#total,4,5,6\n")
    assert numbers_of(read_data(path, exclude="id")) == pytest.approx(VALUES)


def test_one_word_over_the_last_of_several_columns_is_a_title(tmp_path):
    data = read_data(saved(tmp_path, ",,Draft\n" + pd.DataFrame(VALUES).to_csv(header=False, index=False)))
    assert (data.outputs, numbers_of(data)) == (("2",), pytest.approx(VALUES))


def test_a_target_of_dashes_is_not_dropped(tmp_path):
    with pytest.raises(DataError, match="the target"):
        read_data(saved(tmp_path, "1.5,2,-\n2.5,1,-\n3.5,7,-\n"))


@pytest.mark.parametrize("names", ["400.5,500.5,450", "201801,201802,201803"])
def test_a_first_row_that_lies_far_from_the_others_is_asked_about(tmp_path, names):
    with pytest.raises(DataError, match="may be a header or data"):
        read_data(saved(tmp_path, f"sample,{names}\n" + with_ids(list("abcdefghijkl"), header=False)), exclude=0)


@pytest.mark.parametrize("years", [[2018, 2019, 2020], [2020, 2018, 2019], [2020, 2010, 2000]])
@pytest.mark.parametrize("scale", [1, 1000], ids=["fractions", "counts"])
@pytest.mark.parametrize("has_names", [True, False])
def test_a_header_of_years_is_asked_about(tmp_path, years, scale, has_names):
    frame = pd.DataFrame(VALUES if scale == 1 else (abs(VALUES) * scale).astype(int), list("abcdefghijkl"), years)
    path = saved(tmp_path, frame.rename_axis("country").to_csv(index=has_names))
    for exclude in (None, 0):
        with pytest.raises(DataError, match="may be a header or data"):
            read_data(path, exclude=exclude)
    data = read_data(path, header=True, exclude="country" if has_names else None)
    assert (data.outputs, numbers_of(data).tolist()) == ((str(years[-1]),), frame.to_numpy().tolist())


def test_rows_that_all_hold_years_are_data(tmp_path):
    assert len(read_data(saved(tmp_path, "1901,1950,1980\n1920,1944,2001\n1899,1930,1931\n")).x) == 3


def test_names_from_a_comment_that_may_be_prose_get_a_note(tmp_path):
    rows = "\n".join(" ".join(map(str, row)) for row in VALUES)
    assert "comment in line 1" in read_data(saved(tmp_path, f"# measured last week\n{rows}")).notes[0]
    assert read_data(saved(tmp_path, f"# x t u\n{rows}")).notes == ()


@pytest.mark.parametrize(
    "twin", [unicodedata.normalize("NFD", "Saint Étienne"), "Saint\u00a0Étienne", "Saint  Étienne\u200b"]
)
def test_texts_that_print_alike_are_one_category(twin):
    data = read_data(pd.DataFrame({"city": ["Saint Étienne", twin, "Lyon"], "y": range(3)}), one_hot=True)
    assert (data.inputs, data.x.tolist()) == (("city=Lyon", "city=Saint Étienne"), [[0, 1], [0, 1], [1, 0]])


def test_texts_that_differ_in_case_stay_apart_with_a_note():
    data = read_data(pd.DataFrame({"city": ["Paris", "PARIS", "Lyon"], "y": range(3)}), one_hot=True)
    assert len(data.inputs) == 3
    assert "'PARIS' and 'Paris' count as different" in data.notes[0]


@pytest.mark.parametrize(
    ("codes", "names"),
    [
        ("1.1 1.10 1.2 1.1", ["1.1", "1.10", "1.2"]),
        ("1 1.0 2.5 2.5", ["1", "2.5"]),
        ("0.50 0.25 0.50 1", ["0.25", "0.5", "1"]),
    ],
)
def test_codes_that_are_one_number_stay_apart_if_their_fractions_differ(tmp_path, codes, names):
    path = saved(tmp_path, "v,y\n" + "".join(f"{code},{k}\n" for k, code in enumerate(codes.split())))
    assert read_data(path, one_hot="v").inputs == tuple(f"v={name}" for name in names)


@pytest.mark.parametrize("gap", ["-", "None", "Null"])
def test_pandas_itself_reads_every_spelling_of_a_gap(tmp_path, monkeypatch, gap):
    path = saved(tmp_path, f"a,kind,y\n1.5,-,2\n{gap},up,3\n2.5,up,4\n")
    monkeypatch.setattr("condensation.analysis.data._body.Body.as_written", None)
    calls, read_csv = [], pd.read_csv
    monkeypatch.setattr(pd, "read_csv", lambda *a, **k: calls.append(1) or read_csv(*a, **k))
    data = read_data(path, one_hot=True, drop_incomplete=True)
    assert (len(calls), data.inputs, data.x.tolist()) == (1, ("a", "kind=-", "kind=up"), [[1.5, 1, 0], [2.5, 0, 1]])


@pytest.mark.parametrize("position", [0, 1])
def test_a_position_of_0_or_1_is_not_taken_for_false_or_true(tmp_path, monkeypatch, position):
    monkeypatch.setattr("condensation.analysis.data._from_table.BLOCK", 10)
    np.save(tmp_path / "t.npy", np.arange(36.0).reshape(12, 3) % 2)
    assert len(read_data(tmp_path / "t.npy", one_hot=position).inputs) == 3


def test_formats_are_told_by_more_than_their_first_letters(tmp_path):
    import pyarrow.feather

    frame = pd.DataFrame(VALUES, columns=["PAR1", "PAR2", "y"])
    with warnings.catch_warnings(action="ignore"):
        pyarrow.feather.write_feather(frame, tmp_path / "t.feather", version=1)
        for path in saved(tmp_path, frame.to_csv(index=False)), tmp_path / "t.feather":
            assert numbers_of(read_data(path)) == pytest.approx(VALUES)


def test_a_sparse_matrix_is_one_table_unless_it_is_too_large(tmp_path):
    scipy.sparse.save_npz(tmp_path / "t.npz", scipy.sparse.csr_matrix(VALUES))
    assert numbers_of(read_data(tmp_path / "t.npz")) == pytest.approx(VALUES)
    scipy.io.savemat(tmp_path / "t.mat", {"X": scipy.sparse.eye(20_000, 60_000, format="csc"), "y": np.ones(20_000)})
    with pytest.raises(DataError, match=r"sparse matrix of shape \(20000, 60000\)"):
        read_data(tmp_path / "t.mat")


def test_mixed_cells_beside_the_data_are_left_out(tmp_path):
    layers = np.array([{"size": 1}, np.arange(5)], dtype=object)
    scipy.io.savemat(tmp_path / "t.mat", {"X": VALUES[:, :2], "y": VALUES[:, 2], "opt": {"layers": layers}})
    assert numbers_of(read_data(tmp_path / "t.mat")) == pytest.approx(VALUES)


def test_columns_that_are_all_excluded_are_named():
    with pytest.raises(DataError, match="'a' is both in `columns` and in `exclude`"):
        read_data(pd.DataFrame(VALUES, columns=list("aby")), columns="a", exclude="a")
    with pytest.raises(DataError, match="'a' is both an input and the target"):
        read_data(pd.DataFrame(VALUES, columns=list("aby")), columns="a,b", target="a,b")


def test_an_input_named_bias_is_told_from_the_bias():
    found = c.predict_orientations("tanh", pd.DataFrame(VALUES, columns=["bias", "b", "y"]))
    assert found.coordinates == ("input 'bias'", "b", "bias")


def test_a_suggested_call_may_exclude_a_column_that_was_to_be_encoded():
    data = pd.DataFrame(VALUES, columns=list("aby")).assign(kind=np.nan)
    with pytest.raises(DataError) as error:
        read_data(data, one_hot="kind", target="y")
    found = eval(str(error.value).splitlines()[-1], {"read_data": read_data, "data": data})
    assert numbers_of(found) == pytest.approx(VALUES)


EXTRAS = {
    "date": [f"2020-01-{day:02}" for day in range(1, 13)],
    "name": [f"#{k}" if k % 2 else f"n{k}" for k in range(12)],
    "kind": ["low", "high"] * 6,
}


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(list(EXTRAS)), min_size=1, unique=True), st.sets(st.integers(0, 11), max_size=9))
def test_the_call_that_an_error_suggests_gives_the_numbers_that_were_written(tmp_path_factory, extras, without_target):
    frame = pd.DataFrame({name: EXTRAS[name] for name in extras} | dict(zip("aby", VALUES.T, strict=True)))
    frame.loc[list(without_target), "y"] = np.nan
    path = saved(tmp_path_factory.mktemp("suggested"), frame.to_csv(index=False))
    with pytest.raises(DataError) as error:
        read_data(path)
    data = eval(str(error.value).splitlines()[-1], {"read_data": read_data}).to_frame()
    expected = pd.read_csv(io.StringIO(frame.to_csv())).dropna()
    assert data[list("aby")].to_numpy() == pytest.approx(expected[list("aby")].to_numpy())
    assert "kind" not in extras or data.filter(like="kind=").sum(axis=1).eq(1).all()


@pytest.mark.parametrize("spare", ["-", "none"])
def test_a_late_row_is_too_long_even_if_its_spare_cell_could_be_a_gap(tmp_path, spare):
    path = tmp_path / "table.csv"
    path.write_text("a,b,y\n" + "1,2,3\n2,1,5\n" * 200 + f"1,5,2,{spare}\n")
    with pytest.raises(DataError, match="line 402"):
        read_data(path)
