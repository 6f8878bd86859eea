import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import softfuzz
from softfuzz.core.dtypes import FORMATS
from softfuzz.inputs.logit_files import read_logits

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
        "# a,b,c,label\n1.5,-2.25,100,2.0e+00\n0.5,-inf,3,0.0e+00\n",
        "# logits step one\n1.5 -2.25  100\n 0.5 -inf 3\n",
        "0,1,2,label\n1.5,-2.25,100,2\n0.5,-inf,3,0\n",
        'text,0,1,2\n"one, two",1.5,-2.25,100\n,0.5,-inf,3\n',
        "My logits\n\na;b;c\n1,5;-2,25;100\n0,5;-inf;3\n",
        "1.5\t−2.25\t1E+02\t\n.5\t-Infinity\t+3\t\n",
        "token,a,b,c\nplay,1.5,-2.25,100\n##ing,0.5,-inf,3\n",
        "piece,a,b,c\n#,1.5,-2.25,100\n# a remark, with, too, many, commas\nx,0.5,-inf,3\n",
        "prompt,a,b,c\n<|im_start|>a|b;c,1.5,-2.25,100\n<|im_start|>d|e;f,0.5,-inf,3\n",
        'said,a,b,c\n"the cat\nsat, 4",1.5,-2.25,100\nb,0.5,-inf,3\n',
        "token,a,b,c\n1999,1.5,-2.25,100\n3.14,0.5,-inf,3\n",
        "1.5,-2.25,100\n# 7.5,8.5,9.5\n0.5,-inf,3\n",
    ],
)
def test_csv_as_people_save_it(text):
    Path("x.csv").write_bytes(text.encode())
    np.testing.assert_array_equal(rows_of("x.csv"), X)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0,1,2\n1.5,2.5,3.5\n", "line 1 .* may be a header"),
        ("0,1.5,2.5\n1,0.5,3.5\n", "column 1 .*may be an index"),
        ("a,b,c\n7,1.5,2.5\n8,0.5,3.5\n", "column 1 .*may be an index"),
        ("a,target\n1.5,2.5\n", "'target'. is named like an index or labels"),
        ("3,1,2\n1.5,2.5,3.5\n", "line 1 .* may be a header"),
        ("0,1,2\n7,4,9\n", "line 1 .* may be a header"),
        ("0\n1.5\n2.5\n", "line 1 .* may be a header"),
        ("17,1.5,2.5\n4,0.5,3.5\n", "column 1 may be an index"),
        ("a,b,truth\n1.5,2.5,1\n0.5,3.5,0\n", "column 3 .'truth'. may be an index or labels"),
        ("1.5,2.5,1.0e+00\n0.5,3.5,0.0e+00\n", "column 3 may be an index or labels"),
        ("0.0,1.5\n1.0,0.5\n2.0,2.5\n", "column 1 may be an index"),
        ("1.5,50256,2.5\n0.5,-100,3.5\n2.5,13,1.5\n", "column 2 may be an index or labels"),
        ("a,b\n0.5,2.5\n12_3,1.5\n", "line 3, column 1 is '12_3'"),
        ("a,b,c\n1.5,2.5,\n0.5,3.5,1.5\n", "line 2, column 3 is ''"),
        ("id,a,b\n1,1.5,2.5\nTotal,1.5,2.5\n", "line 3 has 'Total'"),
        ('word,a,b\nthe,1.5,2.5\n",0.5,3.5\nan,1,2\n', "a quote is left open after line 2"),
        ("1,5;2.5\n", "'1,5' on line 1 may mark thousands or decimals"),
        ("1.5,2.5\n3.5\n", "line 2, column 2 is ''"),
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


def test_each_line_that_is_left_out_is_counted():
    Path("x.csv").write_text("My logits\n1.5,2.5\n#0.5,3.5\n# a remark\n2.5,0.5\n")
    assert read_logits("x.csv").skipped == ("1 lines above the first row", "2 comment lines")


def test_a_column_of_whole_numbers_is_read_once_it_is_named_as_logits():
    Path("x.csv").write_text("logit_0,logit_1\n0,1.5\n1,2.5\n")
    assert rows_of("x.csv").tolist() == [[0, 1.5], [1, 2.5]]


def test_a_row_that_numpy_saved_as_a_column_is_one_row():
    np.savetxt("x.txt", X[0])
    np.testing.assert_array_equal(rows_of("x.txt"), X[:1])


def test_a_csv_file_needs_under_three_times_its_size_in_memory():
    np.savetxt("x.csv", np.random.default_rng(0).standard_normal((8000, 20)), "%.3f", ",")
    tracemalloc.start()
    read_logits("x.csv")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 3 * Path("x.csv").stat().st_size


def save_tensors(name, **tensors):
    import safetensors.torch
    import torch

    (torch.save if name.endswith(".pt") else safetensors.torch.save_file)(tensors, name)


@pytest.mark.parametrize("name", ["x.pt", "x.safetensors"])
def test_float8_logits_are_read_and_a_type_that_is_not_known_is_refused(name):
    import torch

    logits = torch.tensor([[1.5, -448, 0.25], [0, 2, 3]])
    save_tensors(name, logits=logits.to(torch.float8_e4m3fn))
    np.testing.assert_array_equal(rows_of(name).astype(np.float32), logits)
    save_tensors(name, logits=logits.abs().to(torch.float8_e8m0fnu), scale=torch.ones(2))
    with pytest.raises(softfuzz.UsageError, match=r"holds logits .* as float32"):
        read_logits(name)


@pytest.mark.parametrize("other", [[2, 0], [0.5, 0.25]])
def test_bfloat16_in_an_npz_is_refused_whatever_lies_beside_it(other):
    np.savez("x.npz", logits=X.astype(FORMATS["bfloat16"].dtype), other=other)
    with pytest.raises(softfuzz.UsageError, match=r"holds logits .* as float32"):
        read_logits("x.npz")


def test_a_logit_that_overflows_downward_is_a_mask():
    np.save("x.npy", np.array([[0, 0, 0], [1000, 0, np.finfo(np.float32).min]], np.float32))
    result = softfuzz.check("naive", dtype="bfloat16", inputs="x.npy")
    assert [finding.origin for finding in result.findings] == ["row 1 of x.npy"]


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
