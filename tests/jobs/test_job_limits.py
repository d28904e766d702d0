"""A job file that is past a limit is refused at once, in little memory."""

import re
from pathlib import Path

import pytest
import zarr
from peaks import cheaply

HEAD = "version: 1\ninput: in.zarr\noutput: out.zarr\ncluster: none\n"

LAUGHS = "a0: &a0 [1,1,1,1,1,1,1,1,1]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{','.join([f'*a{n}'] * 9)}]\n" for n in range(12)
)

CHAIN = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(99))


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("#" * 2**20, "1 MiB|1,048,576|1.05 MB"),
        ("steps: " + "[" * 10**5, "nested deeper than the limit of 32"),
        (LAUGHS, "over the limit of 1,048,576 values"),
        (CHAIN, "nested deeper"),
        ("steps: &a [*a]", "no known alias"),
        ("steps: [" + "laplace," * 257 + "]", "256"),
        ("steps: ['uniform:size=100003']", "100,?001"),
        ("steps: ['gaussian:sigma=1e5']", "100,?001"),
        ("steps: ['median:size=9001']", "16,777,216"),
        ("steps: [laplace]\nchunks: 1e5", "2 GiB"),
    ],
    ids=lambda text: text[:20],
)
def test_a_job_file(cli, text, says):
    zarr.create_array("in.zarr", shape=(10**5, 10**5), chunks=(99, 99), dtype="u1")
    Path("job.yaml").write_text(HEAD + text)
    status, _, error = cheaply(lambda: cli("batch", "job.yaml"))
    assert status == 2 and re.search(says, error) and len(error) < 400


def test_a_file_with_no_end(cli):
    assert cheaply(lambda: cli("batch", "/dev/zero"))[0] == 2
