"""A file as people save it gives the numbers of a clean one, or an error that says where to look."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from condensation import CondensationError, CondensationWarning, DataError, predict_orientations, read_data

FRAME = pd.DataFrame({"größe": [-1.5, 0.25, 1234.5, 3.0], "b": [4.0, -5000.0, 6.0, 7.125], "Y": [1.0, 0.5, -2.0, 8.0]})
CLEAN = FRAME.to_csv(index=False)
GERMAN = FRAME.to_csv(index=False, sep=";", decimal=",")
BODY = CLEAN.split("\n", 1)[1]

TEXTS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", " | "),
    "aligned": FRAME.to_string(index=False),
    "comma and tab": CLEAN.replace(",", ",\t"),
    "semicolons": GERMAN,
    "tabs with decimal commas": GERMAN.replace(";", "\t"),
    "spaces with decimal commas": GERMAN.replace(";", " "),
    "quoted decimal commas": FRAME.to_csv(index=False, decimal=","),
    "excel's hint": "sep=;\n" + GERMAN,
    "title": "Results of run 3, March 2024\n\n" + CLEAN,
    "padded title": "Run 3;;\n;;\n" + GERMAN,
    "title without a header": "My results\n" + BODY,
    "no header": BODY,
    "commented header": "# made by a script\n# " + CLEAN.replace(",", " "),
    "units": CLEAN.replace("Y\n", "Y\n(m),(s),[K]\n"),
    "bare units": CLEAN.replace("Y\n", "Y\ns,m/s²,°C\n"),
    "title over a commented header": "Houses\n# " + CLEAN,
    "pandas' double index": FRAME.set_index([list("aabb"), list("cdcd")]).to_csv(),
    "MATLAB's comment": "% " + CLEAN.replace(",", " "),
    "long title": "The results of my third experiment\n" + BODY.replace(",", " "),
    "empty rows": CLEAN.replace("\n", "\n\n,,\n"),
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "pandas' index": FRAME.to_csv(),
    "pandas' numbered header": pd.DataFrame(FRAME.to_numpy()).to_csv(index=False),
    "pandas' index and numbers": pd.DataFrame(FRAME.to_numpy()).to_csv(),
    "R's write.csv": FRAME.set_axis(list("1234")).to_csv(quoting=2),
    "R's write.table": FRAME.set_axis(list("abcd")).to_csv(sep=" ", index_label=False, quoting=2),
    "Unicode minus": CLEAN.replace("-", "−"),
    "thousands": CLEAN.replace("1234.5", '"1,234.5"').replace("-5000.0", '"-5,000"'),
    "German thousands": GERMAN.replace("1234", "1.234").replace("5000,0", "5.000"),
    "French thousands": GERMAN.replace("1234", "1\u202f234").replace("5000", "5 000"),
}


def check(path, **keywords):
    found = read_data(path, **keywords)
    assert np.column_stack([found.x, found.y]).tolist() == FRAME.to_numpy().tolist()
    return found


@pytest.mark.parametrize("name", TEXTS)
def test_layouts_in_every_encoding_and_line_end(tmp_path, name):
    for encoding, end in [
        ("utf-8", "\n"),
        ("utf-8-sig", "\r\n"),
        ("utf-16", "\r"),
        ("utf-16-be", "\n"),
        ("cp1252", "\n"),
    ]:
        if encoding != "cp1252" or name not in ("Unicode minus", "French thousands"):
            (tmp_path / "t.csv").write_bytes(TEXTS[name].replace("\n", end).encode(encoding))
            found = check(tmp_path / "t.csv", target="y" if "Y" in TEXTS[name] else None)
            assert found.inputs == (("größe", "b") if "Y" in TEXTS[name] else ("0", "1"))


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("t.xlsx", FRAME.to_excel),
        ("t.xlsx", lambda path: FRAME.to_excel(path, index=False, startrow=3, startcol=2)),
        ("t.parquet", FRAME.to_parquet),
        ("t.txt", lambda path: np.savetxt(path, FRAME)),
        ("t.npy", lambda path: np.save(path, FRAME)),
        ("t.npy", lambda path: np.save(path, FRAME.to_records(index=False))),
        ("t.npz", lambda path: np.savez(path, y=FRAME.Y, X=FRAME.iloc[:, :2])),
    ],
)
def test_formats(tmp_path, name, write):
    write(tmp_path / name)
    check(tmp_path / name)


@pytest.mark.parametrize(
    ("text", "words", "remedy", "rows"),
    [
        (
            "a,y\n1,2\n\n3,\n5,6",
            "line 4, column 'y'.*empty.*drop_incomplete=True",
            {"drop_incomplete": True},
            [[1, 2], [5, 6]],
        ),
        ("a,y\n#N/A,2\n3,4", "line 2, column 'a'.*drop_incomplete=True", {"drop_incomplete": True}, [[3, 4]]),
        ("day,a,y\n2024-01-05,1,2", "line 2, column 'day'.*date.*exclude", {"columns": "A"}, [[1, 2]]),
        ("who;a;y\nBo;1,5;2\nAl;3;4", "line 2, column 'who'.*text.*exclude", {"columns": [1]}, [[1.5, 2], [3, 4]]),
        ("a\ty\n1,234\t2", "line 2, column 'a'.*`decimal`", {"decimal": ","}, [[1.234, 2]]),
        ("0,1\n0.5,2.5", "line 1.*header=False", {"header": False}, [[0, 1], [0.5, 2.5]]),
        ("0,1,2\n150,120,133", "line 1.*header=True", {"header": True}, [[150, 120, 133]]),
        ("0 1 2\n0.1 0.9 2.2", "line 1.*header=False", {"header": False}, [[0, 1, 2], [0.1, 0.9, 2.2]]),
        ("a,y\n2020,1,200\n2021,2,350", "line 2.*3 cells under 2 names", {"header": True}, [[1, 200], [2, 350]]),
        ("a\ty\n950\t1\n1.200\t2", "line 3, column 'a'.*`decimal`", {"decimal": ","}, [[950, 1], [1200, 2]]),
        ("2019,2020,2021\n0.5,1.5,2.5", "line 1.*header=True", {"header": True}, [[0.5, 1.5, 2.5]]),
        (
            "n,a,y\nBo,NA,NA\nAl,1,2\nCy,3,4",
            "line 2, column 'n'",
            {"columns": "a", "drop_incomplete": True},
            [[1, 2], [3, 4]],
        ),
        ('n,a,y\nb,1,2\n"two\nlines",3,4', "line 2, column 'n'", {"columns": "a"}, [[1, 2], [3, 4]]),
        ("a,y,n\n1.5,2,a;1\n2.5,3,b;2", "line 2, column 'n'", {"columns": "a", "target": "y"}, [[1.5, 2], [2.5, 3]]),
        (",a,y\n0.5,1,2", "no name.*`columns`", {"columns": [0, "a"]}, [[0.5, 1, 2]]),
    ],
)
def test_the_error_names_the_place_and_the_option_that_settles_it(tmp_path, text, words, remedy, rows):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(DataError, match=f"(?s){words}"):
        read_data(tmp_path / "t.csv")
    found = read_data(tmp_path / "t.csv", **remedy)
    assert np.column_stack([found.x, found.y]).tolist() == rows
    assert "drop_incomplete" not in remedy or "1 incomplete row" in found.notes[-1]


@pytest.mark.parametrize(
    "text",
    [
        "a,y\n5%,10%\n3,4\n5,6",
        "a,y\n1,oops\n3,4\n5,6",
        "1.5,oops\n3,4\n5,6",
        "a,y\n1,2\n3,4,5\n6,7",
        'a,y\n1,2\n3,"4\n5,6',
    ],
)
def test_a_bad_row_is_never_dropped_silently(tmp_path, text):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(DataError, match="line"):
        read_data(tmp_path / "t.csv", drop_incomplete=True)


def test_sheets_labels_and_pickles(tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        (FRAME * 2).to_excel(book, sheet_name="old")
        FRAME.to_excel(book, sheet_name="new")
    with pytest.raises(DataError, match="`sheet`"):
        read_data(tmp_path / "t.xlsx")
    check(tmp_path / "t.xlsx", sheet="NEW")
    check(tmp_path / "t.xlsx", sheet=1)
    (tmp_path / "t.csv").write_text("a,kind\n1,cat\n2,None\n3,cat")
    assert read_data(tmp_path / "t.csv", labels=True).outputs == ("None", "cat")
    np.save(tmp_path / "t.npy", FRAME.astype(object))
    (tmp_path / "t.pkl").write_bytes(pickle.dumps(FRAME))
    for name in ("t.npy", "t.pkl"):
        with pytest.raises(DataError, match="pickle"):
            read_data(tmp_path / name)


def test_raw_scales_are_warned_of_and_can_be_standardised():
    frame = FRAME.assign(b=FRAME.b * 1e4)
    with pytest.warns(CondensationWarning, match="ill-conditioned"):
        predict_orientations("tanh", frame)
    assert "standardised" in predict_orientations("tanh", read_data(frame, standardize=True)).notes[0]


def test_any_table_is_read_right_and_few_are_refused(tmp_path):
    accepted = []

    @settings(max_examples=150)
    @given(
        st.lists(st.lists(st.floats(-1e9, 1e9), min_size=3, max_size=3), min_size=1, max_size=5),
        st.sampled_from([",.", ";,", ";.", "\t.", "\t,", " ."]),
        st.booleans(),
        st.booleans(),
    )
    def read_back(rows, marks, header, index):
        frame = pd.DataFrame(rows, columns=["a", "b", "y"])
        frame.to_csv(tmp_path / "t.csv", sep=marks[0], decimal=marks[1], header=header, index=index and header)
        try:
            found = read_data(tmp_path / "t.csv")
        except DataError:
            accepted.append(False)
            return
        accepted.append(True)
        assert np.column_stack([found.x, found.y]).tolist() == rows

    read_back()
    assert np.mean(accepted) > 0.9


def test_any_bytes_give_finite_numbers_or_our_error(tmp_path):
    accepted = []
    noise = st.binary(max_size=60) | st.text('0123.,;\t\n "#-eay', max_size=40).map(str.encode)

    @settings(max_examples=300)
    @given(noise, st.sampled_from([b"", b"a,y\n1,2\n3,4\n"]), st.booleans())
    def read(raw, table, noise_first):
        (tmp_path / "t.csv").write_bytes(raw + b"\n" + table if noise_first else table + raw)
        try:
            found = read_data(tmp_path / "t.csv")
        except CondensationError:
            return
        accepted.append(raw)
        assert np.isfinite(np.column_stack([found.x, found.y])).all()

    read()
    assert len(accepted) >= 20


def test_tables_that_could_be_misread(tmp_path):
    def read(text, **keywords):
        (tmp_path / "t.csv").write_text(text)
        return read_data(tmp_path / "t.csv", **keywords)

    assert read("x y\n1,5 100,5\n2,7 200,5").y.tolist() == [[100.5], [200.5]]
    assert read("% fat,age\n1,2\n3,4", target="% fat").y.tolist() == [[1], [3]]
    assert read("a,y,,,\n1,2,,,\n3,4,,mean,4\n5,6,,,", columns="a", target="y").y.tolist() == [[2], [4], [6]]
    assert "'Total'" in read(",a,y\nBo,1,2\nAl,3,4\nTotal,4,6").notes[-1]
    np.savez(tmp_path / "t.npz", y=[1, 2], X=[3, 4], y_err=[5, 6])
    with pytest.raises(DataError, match="several arrays"):
        read_data(tmp_path / "t.npz")
    assert read_data(tmp_path / "t.npz", columns="X").y.tolist() == [[1], [2]]


@pytest.mark.parametrize(
    ("text", "number", "mark"), [("a;y\n1,234;2\n5,678;3", 1.234, ","), ('a,y\n"1,234",2\n"5,678",3', 1234, ".")]
)
def test_the_delimiter_settles_a_comma_that_no_other_cell_explains(tmp_path, text, number, mark):
    (tmp_path / "t.csv").write_text(text)
    found = read_data(tmp_path / "t.csv")
    assert (found.x[0, 0], found.y.tolist()) == (number, [[2], [3]])
    assert f"'1,234' was read with the decimal mark {mark!r}." in found.notes
