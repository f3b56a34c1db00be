"""Text, dates and gaps among the columns, and the formats whose numbers never pass through text."""

import bz2
import gzip
import lzma
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow
import pytest
import scipy.io

from condensation import DataError, read_data
from condensation.analysis.data import _body

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(6, 3)), RNG.normal(size=6)
NUMBERS = pd.DataFrame(np.column_stack([X, Y]), columns=["a", "b", "c", "y"])
MIXED = pd.DataFrame(
    {
        "name": list("ABCDEF"),
        "day": pd.date_range("2020-01-01", periods=6),
        "sex": list("fmmffm"),
        "age": [31, 45, None, 27, 50, 38],
        "y": Y,
    }
)


def assert_is_the_data(found):
    assert (found.x.tolist(), found.y.ravel().tolist()) == (X.tolist(), Y.tolist())


@pytest.mark.parametrize("write", [pd.DataFrame.to_csv, pd.DataFrame.to_excel, pd.DataFrame.to_parquet, None])
def test_one_error_names_every_column_and_its_call_works(tmp_path, write):
    data = MIXED if write is None else tmp_path / "t.xlsx"
    if write is not None:
        write(MIXED, data, index=False)
    with pytest.raises(DataError) as error:
        read_data(data, standardize_target=True)
    *problems, call = str(error.value).splitlines()
    assert all(f"column {name!r}" in "".join(problems) for name in ("name", "day", "sex", "age"))
    found = eval(call, {"read_data": read_data, "data": data})
    complete = MIXED.dropna()
    assert found.inputs == ("sex=f", "sex=m", "age")
    assert found.x.tolist() == pd.get_dummies(complete.sex).assign(age=complete.age).to_numpy(float).tolist()
    assert found.y.ravel() == pytest.approx((complete.y - complete.y.mean()) / complete.y.std(ddof=0))


def test_categories_need_no_option_and_numbers_can_be_encoded_by_name():
    frame = pd.DataFrame({"sex": pd.Categorical(list("fmmffm")), "gears": [3, 4, 5, 3, 4, 5], "y": Y})
    assert read_data(frame).inputs == ("sex=f", "sex=m", "gears")
    assert read_data((frame[["sex"]], Y)).x.tolist() == pd.get_dummies(frame.sex).to_numpy(float).tolist()
    assert read_data(frame, one_hot="gears", exclude="sex").x.tolist() == np.eye(3)[[0, 1, 2] * 2].tolist()
    with pytest.raises(DataError, match="not among the inputs"):
        read_data(frame, one_hot="y")


def zipped(path, content):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("t.csv", content)
        archive.writestr("__MACOSX/._t.csv", "")


CSV = NUMBERS.to_csv(index=False).encode()
WRITERS = {
    "t.gz": lambda path: path.write_bytes(gzip.compress(CSV)),
    "t.bz2": lambda path: path.write_bytes(bz2.compress(CSV)),
    "t.xz": lambda path: path.write_bytes(lzma.compress(CSV)),
    "t.zst": lambda path: path.write_bytes(pyarrow.compress(CSV, "zstd", asbytes=True)),
    "t.zip": lambda path: zipped(path, CSV),
    "t.feather": NUMBERS.to_feather,
    "shuffled.parquet": NUMBERS.set_axis([5, 3, 9, 1, 0, 7]).to_parquet,
    "t.mat": lambda path: scipy.io.savemat(path, {"y": Y, "X": X, "sigma": 0.1}),
    "struct.mat": lambda path: scipy.io.savemat(path, {"set": {"inputs": X.T, "targets": Y}}),
    "split.npz": lambda path: np.savez(path, x_test=-X, y_train=Y, x_train=X, y_test=-Y),
    "labels first.npz": lambda path: np.savez(path, labels=Y, images=X[:, None]),
}


@pytest.mark.parametrize("name", WRITERS)
def test_formats(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert_is_the_data(read_data(tmp_path / name))


def test_the_test_set_can_be_chosen(tmp_path):
    np.savez(tmp_path / "t.npz", x_train=-X[:4], y_train=-Y[:4], x_test=X, y_test=Y)
    assert_is_the_data(read_data(tmp_path / "t.npz", target="y_test"))


def test_an_index_that_arrow_stored_is_no_target(tmp_path):
    frame = pyarrow.Table.from_pandas(NUMBERS.set_axis([5, 3, 9, 1, 0, 7])).to_pandas(ignore_metadata=True)
    frame.to_csv(tmp_path / "t.csv", index=False)
    assert frame.columns[-1] == "__index_level_0__"
    assert_is_the_data(read_data(frame))
    assert_is_the_data(read_data(tmp_path / "t.csv"))


@pytest.mark.parametrize(
    ("head", "names"),
    [
        ("% Model: heat.mph\n% Length unit: m\n% a  b  c  T (K)\n", ("a", "b", "c")),
        ("# Created by Octave 8.4.0, Mon Jan 01\n# name: data set\n# type: real full matrix\n", None),
    ],
)
def test_metadata_is_not_taken_for_names(tmp_path, head, names):
    body = CSV.decode().split("\n", 1)[1].replace(",", " ")
    (tmp_path / "bare.txt").write_text(body)
    (tmp_path / "t.txt").write_text(head + body)
    found = read_data(tmp_path / "t.txt")
    assert_is_the_data(found)
    assert found.inputs == (names or read_data(tmp_path / "bare.txt").inputs)


def test_a_formula_without_a_value_is_refused_by_name(tmp_path):
    book = openpyxl.Workbook()
    for row in [("x", "y"), *((k, f"=A{k + 2}^2") for k in range(4))]:
        book.active.append(row)
    book.save(tmp_path / "t.xlsx")
    with pytest.raises(DataError, match=r"line 2, column 'y'.*formula.*save it"):
        read_data(tmp_path / "t.xlsx")


@pytest.mark.parametrize("kind", ["float32", ">f4", "Float32", "float32[pyarrow]"])
def test_float32_is_known_however_it_is_stored(kind):
    data = (X.astype(kind), Y) if kind == ">f4" else NUMBERS.astype(kind)
    assert read_data(data).precision == np.finfo(np.float32).eps


@pytest.mark.parametrize("late_line", ["7,,1", "7,True,1", '7,"two\nlines",1', "7,1,1,1,1", "7,1,1,1", "\n" * 40])
def test_a_file_that_is_read_in_pieces_gives_what_it_gives_whole(tmp_path, monkeypatch, late_line):
    rows = "".join(f"{k},{k % 7},{k % 2}\n" for k in range(400))
    (tmp_path / "t.csv").write_text(f"a,b,y\n{rows}{late_line}\n{rows}")

    def outcome():
        try:
            return read_data(tmp_path / "t.csv", drop_incomplete=True).x.tolist()
        except DataError as error:
            return str(error)

    whole = outcome()
    assert "line 402" in whole or "line 403" in whole or len(whole) == 800
    monkeypatch.setattr(_body, "_PIECE", len(rows) - 1)  # so that the late line starts a piece
    monkeypatch.setattr(_body, "_LEAST_BYTES_PER_COLUMN", 1)
    assert outcome() == whole


@pytest.mark.parametrize(
    ("names", "target"),
    [
        (("hours", "sleep", "test_score"), "test_score"),
        (("t", "x", "val"), "val"),
        (("output_power", "class_size", "life"), "life"),
        (("lbl", "img"), "lbl"),
        (("X_train", "y_train", "X_dev", "y_dev"), "y_train"),
        (("Xte", "yte", "Xtr", "ytr"), "ytr"),
    ],
)
def test_the_target_among_named_arrays(tmp_path, names, target):
    np.savez(tmp_path / "t.npz", **{name: Y + k for k, name in enumerate(names)})
    found = read_data(tmp_path / "t.npz")
    assert found.y.ravel().tolist() == (Y + names.index(target)).tolist()
    assert found.x.shape[1] == (1 if len(names) == 4 else len(names) - 1)


def test_matlab_structs_and_samples_in_columns(tmp_path):
    scipy.io.savemat(tmp_path / "a.mat", {"test": {"X": -X, "y": -Y}, "train": {"X": X, "y": Y}})
    assert_is_the_data(read_data(tmp_path / "a.mat"))
    scipy.io.savemat(tmp_path / "b.mat", {"inputs": X.T, "targets": X.T[:2]})
    assert read_data(tmp_path / "b.mat").y.tolist() == X[:, :2].tolist()


@pytest.mark.parametrize(
    ("text", "keywords", "inputs", "n_rows"),
    [
        ('% Version,COMSOL 6\n% Table,Probe\n% t (s),"T (K), Point: 1"\n1.5,2\n2.5,3\n', {}, ("t (s)",), 2),
        ("% Version,COMSOL 6\n% Description,Line graph\n1.5,2\n2.5,3\n", {}, ("0",), 2),
        ("# time T=300K y=f(x)\n1 2.5 3\n2 3.5 4\n", {}, ("time", "T=300K"), 2),
        ('a,y,note\n1,2,ok\n2,3,"see\n#12"\n3,4,ok\n4,5,"see\n#15"\n', {"exclude": "note"}, ("a",), 4),
        ('a,y\n1,2\n" "," "\n\u3000\n\f\n4,5\n', {}, ("a",), 2),
        ("a§y\n1§2\n4§5\n", {"delimiter": "§"}, ("a",), 2),
        ("cap;y\nx;p\nz;q\nx;p\n", {"one_hot": True, "labels": True}, ("cap=x", "cap=z"), 3),
        ("x,p\nz,q\nx,q\nz,p\n", {"one_hot": True, "labels": True}, ("0=x", "0=z"), 4),
        ("f,NA\nm,2\nf,3\nm,4\n", {"one_hot": True, "drop_incomplete": True}, ("0=f", "0=m"), 3),
    ],
)
def test_texts_that_could_be_misread(tmp_path, text, keywords, inputs, n_rows):
    (tmp_path / "t.csv").write_text(text, encoding="utf-8")
    found = read_data(tmp_path / "t.csv", **keywords)
    assert (found.inputs, len(found.x)) == (inputs, n_rows)


def test_the_numbers_of_a_small_file_in_an_unknown_encoding(tmp_path):
    (tmp_path / "t.csv").write_text("\u0440\u043e\u0441\u0442,\u0432\u0435\u0441\n1,2\n3,4\n", encoding="cp1251")
    found = read_data(tmp_path / "t.csv")
    assert (found.x.tolist(), "not UTF-8" in found.notes[0]) == ([[1], [3]], True)


def test_prices_are_not_taken_for_classes():
    with pytest.raises(DataError, match="plain numbers") as error:
        read_data(pd.DataFrame({"a": [1, 2, 3], "y": ["$2.50", "$3.10", "$2.50"]}))
    assert "labels" not in str(error.value)
