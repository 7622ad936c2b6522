"""Tenant ids as CSV fields, read back by a script and by real spreadsheet programs."""

import csv
import io
import shutil
import subprocess

import pytest

from fairqueue._cli.spreadsheet import text_field

FORMULAS = ["=1+1", "+1+1", "-1+1", "@SUM(1,1)", "\t=1+1", "\r=1+1", " =1+1", "\uff1d1+1", "#N/A"]
NUMBERS = [
    *("007", "1e5", "1E+5", "1.5e-3", "123456789012", "12345678901234567890", "1.10", ".5", "5."),
    *(
        "1,000",
        "1 1/2",
        "50%",
        "$5",
        "5€",
        "(5)",
        "5-",
        " 5",
        "5 ",
        "\uff11\uff12",
        "TRUE",
        "false",
    ),
]
DATES = [
    *("2026-12-01", "2026-12", "1/2", "1-2", "12:30", "1 PM", "3p", "2026-12-01T10:00:00"),
    *("2026-12-01T10:00:00Z", "MARCH1", "sept2", "Dec-26", "1-dec", "Dec 1, 2026", "1st May 2026"),
    *("Tue Dec 1 2026", "2026年12月1日"),
]
MARKED = [*FORMULAS, *NUMBERS, *DATES, "'acme", "'007", '"=1+1"']
ORDINARY = [
    *("acme", "acme.com", "ann@acme.com", "org:42", "tenant-007", "cus_9f2", "_own", "müller", "0"),
    *("42", "12345678901", "3m", "7-eleven", "t1", "a1", "e5", "may", "marketing1", "o'neil"),
    *("507f1f77bcf86cd799439011", "507a1e77aae86ae799439011", "01ARZ3NDEKTSV4RRFFQ69G5FAV"),
    *("123e4567-e89b-12d3-a456-426614174000", "00000000-0000-0000-0000-000000000001"),
]
QUOTED = ["a,=1+1", "a;=1+1", "a\t=1+1", "a =1+1", 'a",=1+1', "a\n=1+1", "a\r=1+1"]


def read(text, **dialect):
    return list(csv.reader(io.StringIO(text, newline=""), **dialect))


@pytest.mark.parametrize("name", MARKED)
def test_an_id_that_would_change_gets_one_apostrophe(name):
    assert read(text_field(name)) == [[f"'{name}"]]


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_id_is_unchanged(name):
    assert text_field(name) == name


@pytest.mark.parametrize("name", QUOTED)
def test_no_separator_splits_an_id(name):
    for delimiter in ",;\t ":
        assert read(text_field(name), delimiter=delimiter) == [[name]]


def through_gnumeric(path):
    subprocess.run(["ssconvert", path, path.with_name("saved.csv")], check=True)
    return path.with_name("saved.csv")


def through_libreoffice(path):
    # Commas, UTF-8 and US English, with "detect special numbers" on.
    options = "44,34,76,1,,1033,false,true"
    command = ["soffice", f"-env:UserInstallation={path.with_name('profile').as_uri()}"]
    command += ["--headless", f"--infilter=CSV:{options}"]
    to = f"csv:Text - txt - csv (StarCalc):{options}"
    command += ["--convert-to", to, "--outdir", path.with_name("saved"), path]
    subprocess.run(command, check=True)
    return path.with_name("saved") / path.name


@pytest.mark.parametrize(
    ("program", "resave"), [("ssconvert", through_gnumeric), ("soffice", through_libreoffice)]
)
def test_a_real_spreadsheet_keeps_each_id(program, resave, tmp_path):
    if not shutil.which(program):
        pytest.skip(f"needs {program}")
    # A spreadsheet has its own way to end a line inside a cell.
    names = [name for name in MARKED + ORDINARY + QUOTED if "\r" not in name]
    fields = ["tenant", *map(text_field, names), "=1+1", "1e5"]
    (tmp_path / "usage.csv").write_bytes("".join(f"{field},1\n" for field in fields).encode())
    rows = read(resave(tmp_path / "usage.csv").read_bytes().decode())
    _, *cells, formula, number = (cell for cell, _ in rows)
    assert formula == "2" and number != "1e5", "it changes no field, so this shows nothing"
    # Gnumeric hides the apostrophe, and LibreOffice shows it.
    pairs = zip(names, cells, strict=True)
    assert [(name, cell) for name, cell in pairs if cell not in (name, f"'{name}")] == []
