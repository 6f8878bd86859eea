import pickle
from pathlib import Path

import numpy as np
import pytest

import softfuzz
from softfuzz.inputs.files import read_logits

X = np.array([[1.5, -2.25, 100.0], [0.5, -np.inf, 3.0]], np.float32)


def rows_of(path):
    return np.concatenate([rows for tensor in read_logits(path) for _, rows in tensor.chunks()])


def save_pt(path):
    import torch

    torch.save({"batch": [torch.from_numpy(X).bfloat16()], "step": 3}, path)


def save_safetensors(path):
    import safetensors.torch
    import torch

    safetensors.torch.save_file({"logits": torch.from_numpy(X).bfloat16()}, path)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("x.npy", lambda path: np.save(path, np.asfortranarray(X.reshape(2, 1, 3)))),
        ("x.npy", lambda path: np.save(path, X.astype(">f8"))),
        ("x.npz", lambda path: np.savez_compressed(path, logits=X, labels=[0, 2])),
        ("x.pt", save_pt),
        ("x.safetensors", save_safetensors),
        ("x.txt", lambda path: np.savetxt(path, X, header="a b c")),
    ],
)
def test_every_format_gives_the_same_rows(name, save):
    save(name)
    np.testing.assert_array_equal(rows_of(name).astype(float), X)


@pytest.mark.parametrize(
    "text",
    [
        "1.5,-2.25,100\n0.5,-inf,3",
        "\ufeffa,b,c\r\n1.5, -2.25, 100\r\n\r\n0.5, -Inf, 3\r\n,,\r\n",
        ",0,1,2\n0,1.5,-2.25,100\n1,0.5,-inf,3\n",
        '"a","b","c"\n"1",1.5,-2.25,100\n"2",0.5,-Inf,3\n',
        "id,a,b,c,label\nx7,1.5,-2.25,100,2\nx8,0.5,-inf,3,0\n",
        "yes,no,y,note\n1.5,-2.25,100,checked\n0.5,-inf,3,to do\n",
        "My logits\n\na;b;c\n1,5;-2,25;100\n0,5;-inf;3\n",
        "1.5\t−2.25\t1E+02\t\n.5\t-Infinity\t+3\t\n",
    ],
)
def test_csv_as_people_save_it(text):
    Path("x.csv").write_bytes(text.encode())
    np.testing.assert_array_equal(rows_of("x.csv"), X)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0,1,2\n1.5,2.5,3.5\n", "line 1 .* may be a header"),
        ("0,1.5,2.5\n1,0.5,3.5\n", "first column .* may be an index"),
        ("a,b,c\n7,1.5,2.5\n8,0.5,3.5\n", "first column .* may be an index"),
        ("a,target\n1.5,2.5\n", "'target' is named like an index or labels"),
        ("1.5,2.5\n3.5\n", "line 2 has 1 values"),
        ("1.5,,2.5\n", "line 1, column 2"),
        ("1.5,NA\n2.5,3.5\n", "line 1, column 2 is 'NA'"),
        ("1,234;2,500\n", "thousands or decimals"),
        ("a,b\n", "no row of numbers"),
        ("", "no row of numbers"),
    ],
)
def test_an_ambiguous_csv_is_refused_with_the_cause(text, message):
    Path("x.csv").write_text(text)
    with pytest.raises(softfuzz.UsageError, match=message):
        read_logits("x.csv")


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "x.pt"])
def test_pickled_code_never_runs(name):
    saves = {"x.npy": np.save, "x.npz": np.savez}
    saves.get(name, lambda path, _: Path(path).write_bytes(pickle.dumps(Trap(), 2)))(name, [Trap()])
    with pytest.raises(softfuzz.UsageError, match=name):
        read_logits(name)
    assert not Path("sprung").exists()


def test_only_the_files_rows_are_counted():
    np.save("x.npy", [[0, 1], [12, 0], [-20, -20], [1e6, 0], [np.nan, 0]])
    report = softfuzz.compare(["naive", "stable"], op="logsumexp", dtype="float16", inputs="x.npy")
    columns = ["verdict", "rows", "nonfinite_rows", "untested_rows"]
    assert report.summary[columns].values.tolist() == [["fail", 4, 2, 1], ["pass", 4, 0, 1]]
    assert report.findings.origin[0] == "row 1 of x.npy"


def test_a_kernel_passes_on_a_file_that_does_not_trigger_its_fault():
    np.save("x.npy", np.random.default_rng(0).standard_normal((70000, 4)))
    result = softfuzz.check("naive", op="cross_entropy", dtype="float64", inputs="x.npy")
    assert result.passed
    assert result.report.summary.rows[0] == 70000


def test_statistics_match_those_of_the_judged_errors():
    x = np.random.default_rng(0).standard_normal((50, 1000)).astype(np.float32)
    np.save("x.npy", x)

    def kernel(x):
        return np.exp(x) / np.exp(x).sum(axis=1, keepdims=True)

    ulps = softfuzz.judge("softmax", kernel(x), x).ulps
    row = softfuzz.compare([kernel], dtype="float32", inputs="x.npy").summary.iloc[0]
    assert row.max_ulp == pytest.approx(ulps.max())
    assert [row.median_ulp, row.p99_ulp] == pytest.approx(np.quantile(ulps, [0.5, 0.99]), 0.04)


def test_a_file_with_no_usable_row_is_untested():
    np.save("x.npy", [[1e6, 0]])
    assert not softfuzz.check("stable", dtype="float16", inputs="x.npy").passed
