"""Files of weights, as people and other programs save them."""

from pathlib import Path

import numpy as np
import pytest

import pipeline as pl
from pipeline.errors import InvalidValueError
from pipeline.steps.weights import read_weights

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

KERNEL = [[1, -2.5, 0.25], [4, 5, 6], [-7, 8, 0]]
COMMAS = "1,-2.5,0.25\n4,5,6\n-7,8,0\n"
SAVED_BY = {
    "pandas": ",0,1,2\n0,1,-2.5,0.25\n1,4,5.0,6.0\n2,-7,8.0,0.0\n",
    "pandas, named index": "row,0,1,2\n0,1,-2.5,0.25\n1,4,5.0,6.0\n2,-7,8.0,0.0\n",
    "pandas, offsets": ",a,b,c\n-1,1,-2.5,0.25\n0,4,5.0,6.0\n1,-7,8.0,0.0\n",
    "pandas, words": ",a,b,c\nup,1,-2.5,0.25\nmid,4,5.0,6.0\ndown,-7,8.0,0.0\n",
    "write.csv": '"","V1","V2","V3"\n"1",1,-2.5,0.25\n"2",4,5,6\n"3",-7,8,0\n',
    "write.csv, dimnames": '"","-1","0","1"\n"-1",1,-2.5,0.25\n"0",4,5,6\n"1",-7,8,0\n',
    "write.csv, no row names": '"V1","V2","V3"\n' + COMMAS,
    "write.csv, numbers as names": '"1","2","3"\n' + COMMAS,
    "write.csv, no quotes": ",V1,V2,V3\n1,1,-2.5,0.25\n2,4,5,6\n3,-7,8,0\n",
    "write.csv2": '"";"V1";"V2";"V3"\n"1";1;-2,5;0,25\n"2";4;5;6\n"3";-7;8;0\n',
    "write.table": '"V1" "V2" "V3"\n"1" 1 -2.5 0.25\n"2" 4 5 6\n"3" -7 8 0\n',
    "write.table, no header": '"row 1" 1 -2.5 0.25\n"row 2" 4 5 6\n"row 3" -7 8 0\n',
    "write.table, no quotes": "V1 V2 V3\n1 1 -2.5 0.25\n2 4 5 6\n3 -7 8 0\n",
    "Excel": "\ufeff1;-2,5;0,25\r\n4;5;6\r\n-7;8;0\r\n",
    "Excel, empty last column": "1;-2,5;0,25;\r\n4;5;6;\r\n-7;8;0;\r\n;;;\r\n",
    "Excel, from B3": "Glättung,,,\n,,,\n,1,-2.5,0.25\n,4,5,6\n,-7,8,0\n",
    "Excel, old Mac": "sep=,\r" + COMMAS.replace("\n", "\r"),
    "MATLAB, save -tabs": "   1.0e+00\t  -2.5e+00\t   2.5e-01\t\n 4\t 5\t 6\t\n -7\t 8\t 0\t\n",
    "MATLAB, writetable": "Row,k1,k2,k3\na,1,-2.5,0.25\nb,4,5,6\nc,-7,8,0\n",
    "MATLAB, typed": "% 3 3\n1, -2.5, 0.25;\n4, 5, 6;\n-7, 8, 0\n",
    "ImageJ, text image": "1.000\t-2.500\t0.250\n4.000\t5.000\t6.000\n-7.000\t8.000\t0.000\n",
    "ImageJ, results": " \tX0\tX1\tX2\n1\t1\t-2.5\t0.25\n2\t4\t5\t6\n3\t-7\t8\t0\n",
    "an editor, with stray tabs": "\t1,-2.5,0.25\t# top\n\t4,5,6\t\n\t\n\t-7,8,0\n",
}


def read(text):
    Path("k.csv").write_bytes(text.encode())
    return read_weights("k.csv", "weights").tolist()


@pytest.mark.parametrize("program", SAVED_BY)
def test_names_and_margins_are_left_out(program):
    assert read(SAVED_BY[program]) == KERNEL


def test_convolving_a_point_with_a_file_from_r_gives_its_kernel(device):
    Path("k.csv").write_text(SAVED_BY["write.csv"])
    point = np.pad([[1.0]], 1)
    assert pl.apply(point, "convolve:weights=k.csv,mode=constant", device=device).tolist() == KERNEL


@pytest.mark.parametrize("shape", [(3, 3), (2, 2), (2, 3), (3, 2), (5, 3), (1, 3), (3, 1)])
@pytest.mark.parametrize("separator", [",", ";", "\t", " "])
@pytest.mark.parametrize("dtype", [int, float])
def test_pandas_gives_its_kernel_or_is_refused(shape, separator, dtype):
    pandas = pytest.importorskip("pandas")
    kernel = (np.arange(np.prod(shape)).reshape(shape) * -3 + 7).astype(dtype)
    frame = pandas.DataFrame(kernel)
    for both in (True, False):
        assert read(frame.to_csv(sep=separator, header=both, index=both)) == kernel.tolist()
    with pytest.raises(InvalidValueError, match=r"first row .* header=False, index=False"):
        read(frame.to_csv(sep=separator, index=False))
    with pytest.raises(InvalidValueError, match=r"first column .* header=False, index=False"):
        read(frame.to_csv(sep=separator, header=False))


@pytest.mark.parametrize(
    "options", [{}, {"delimiter": ",", "header": "0,1,2"}, {"fmt": "%6.2f", "footer": "3 3"}]
)
def test_savetxt(options):
    np.savetxt("k.txt", KERNEL, **options)
    assert read_weights("k.txt", "weights").tolist() == KERNEL


@pytest.mark.parametrize(
    ("text", "kernel"),
    [
        ("0.0,1,2\n-1,0,1\n-2,-1,0", [[0, 1, 2], [-1, 0, 1], [-2, -1, 0]]),
        (",0,1\n0,0,1\n1,1,0", [[0, 1], [1, 0]]),
        ("V1,V2\n0,1\n1,0", [[0, 1], [1, 0]]),
        ("1,2,3\n2,4,6\n3,6,9", [[1, 2, 3], [2, 4, 6], [3, 6, 9]]),
        ("-1,0,1\n-2,0,2\n-1,0,1", [[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]]),
        ("My own kernel\n1 2 1\n2 4 2\n3 6 3", [[1, 2, 1], [2, 4, 2], [3, 6, 3]]),
        ("sobel3\n1,2\n2,1", [[1, 2], [2, 1]]),
        ("0,1,0", [[0, 1, 0]]),
        ("1,2,1,", [[1, 2, 1]]),
        ("0,5;1,125", [[0.5, 1.125]]),
    ],
)
def test_weights_that_resemble_names_are_kept(text, kernel):
    assert read(text) == kernel


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("0,1,2\n" + COMMAS, r"first row of k.csv \(0, 1, 2\) .* write the first as 0\.0"),
        ("My kernel\n0,1,2\n" + COMMAS, "could be column numbers"),
        ("1,2,3\n" + COMMAS, "could be column numbers"),
        ("1 1 2 1\n2 2 4 2\n3 1 2 1", "could be row numbers"),
        ("index,a,b,c\n0,1,2,1\n1,2,4,2\n2,1,2,1", "could be row numbers"),
        ('"","X","V1","V2"\n"1",0,5,6\n"2",1,7,8', "could be row numbers"),
        ("a b\n1 5 6\n2 7 8\n3 9 0", "has no name"),
        (",a,b\n0.5,1,2\n1.5,3,4", "has no name"),
        (",-1,0,1\n-1,1,2,1\n0,2,4,2\n1,1,2,1", "empty cell.* row or column names"),
        ("X,Y,Value\n0,0,1\n1,0,2\n0,1,3\n1,1,4", "as a grid"),
        ("1,2,\n3,4,\n5,6,", "empty column"),
        ("Title,,\n1,2,\n3,4,\n5,6,", "empty column"),
        (",0,1,\n0,1,2,\n1,3,4,\n2,5,6,", "empty column"),
        ("1,2\n3,nan", "line 2: a weight must be finite"),
        (";1;2\n;3;4\n;5;6", "empty column"),
        ("a,b,c,d\n1,2,1,\n2,4,2,\n1,2,1,", "empty cell"),
        (",1,\n1,-4,1\n,1,", "empty cell"),
        ("1,2,1\n,,\n-1,-2,-1", "line 2 is a row of empty cells"),
        ("1,2,1\n2,4,2\n,,", "line 3 is a row of empty cells"),
        ("NA,NA,NA\n1,2,1\n2,4,2", "'NA' is not a number"),
        ("NA,1,2\nNA,3,4\nNA,5,6", "'NA' is not a number"),
        ("#DIV/0!;#DIV/0!\n1;2", "'#DIV/0!' is not a number"),
        ("1,5;\n2,5;", "could be decimal"),
        ("0,5;1.000", "mark thousands"),
    ],
)
def test_a_table_with_two_readings_is_refused(text, says):
    with pytest.raises(InvalidValueError, match=says):
        read(text)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "utf-32"])
def test_a_kernel_file_must_be_utf_8(encoding):
    Path("k.csv").write_text(f"Kernel in °C\n{COMMAS}", encoding)
    with pytest.raises(InvalidValueError, match=r"k\.csv is not UTF-8 text\. Save it"):
        read_weights("k.csv", "weights")


def weights_in(path):
    """Convolve a single point, which gives back the weights that were read."""
    point = np.zeros((2, 3))
    point[1, 1] = 1
    return pl.open(point).convolve(path, mode="constant").compute().tolist()


@pytest.mark.parametrize(
    "content",
    [
        b"1,-2.5,0.001\n4,5,6",
        b"1, -2.5, 1e-3,\r\n\r\n4, 5, 6,\r\n,,,\r\n",
        b"\xef\xbb\xbf1;-2,5;0,001\n4;5;6\n",
        b"# my kernel\n 1  -2.5 1E-3\n 4   5   6 # last\n",
        b"Sobel 2 x 3\n1 -2.5 0.001\n4 5 6\n",
        b'Kernel 2 of my set\n"1","-2.5","0.001"\n"4","5","6"\n',
        "a\tb\tc\n1\t\N{MINUS SIGN}2.5\t.001\n4\t5\t6\n".encode(),
    ],
)
def test_weights_files_as_people_save_them(content, tmp_path):
    (tmp_path / "K.CSV").write_bytes(content)
    assert weights_in(tmp_path / "K.CSV") == [[1, -2.5, 0.001], [4, 5, 6]]


@pytest.mark.parametrize(
    ("content", "says"),
    [
        ("1,2,3\n4,5\n", "line 2 has 2 values"),
        ("1,,3\n4,5,6\n", "line 1 has an empty cell"),
        ("l,2,3\n4,5,6\n", "line 1: 'l' is not a number"),
        ("1/9 1/9 1/9\n4 5 6\n", "'1/9' is not a number"),
        ("0,5 0,5\n1,5 2,5\n", "could be decimal"),
        ("0,25\n0,5\n0,25\n", "could be decimal"),
        ("0,3\n0,4\n0,3\n", "could be decimal"),
        ("1,000;2\n3;4\n", "thousands"),
        ("#DIV/0!,2,3\n4,5,6\n", "'#DIV/0!' is not a number"),
        ("title only\n", "no row of numbers"),
    ],
)
def test_a_weights_file_that_could_be_misread_is_refused(content, says, tmp_path):
    (tmp_path / "k.txt").write_text(content)
    with pytest.raises(ValueError, match=says):
        weights_in(tmp_path / "k.txt")


def test_npy_weights_are_never_unpickled(tmp_path):
    np.save(tmp_path / "k.npy", np.arange(6).reshape(2, 3))
    assert weights_in(tmp_path / "k.npy") == [[0, 1, 2], [3, 4, 5]]
    np.save(tmp_path / "k.npy", np.array([{}]), allow_pickle=True)
    with pytest.raises(ValueError, match="Cannot read the kernel"):
        weights_in(tmp_path / "k.npy")
