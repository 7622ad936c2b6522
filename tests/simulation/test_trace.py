import pytest

from fairqueue._simulation.cells import read_id, write_id
from fairqueue._simulation.columns import ColumnNames
from fairqueue._simulation.sheet import TraceError
from fairqueue._simulation.trace import Task, read_trace

HEADER = "arrival_s,tenant,duration_s\n"
PLAIN = HEADER + "0,zoë,1.5\n2.25,b,1200\n"
TASKS = [
    Task(0, "zoë", "celery", 1_500_000, 1, None),
    Task(2_250_000, "b", "celery", 1_200_000_000, 1, None),
]


@pytest.fixture
def read(tmp_path):
    def read(data, **options):
        (tmp_path / "t.csv").write_bytes(data.encode() if isinstance(data, str) else data)
        return read_trace(tmp_path / "t.csv", **options)

    return read


@pytest.mark.parametrize(
    "data",
    [
        PLAIN,
        *(PLAIN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "cp1252")),
        *(PLAIN.replace("\n", ending) for ending in ("\r\n", "\r", "\n\n,,\n")),
        *(PLAIN.replace(",", separator) for separator in ("\t", "|", " , ")),
        "Tasks, March\n\n" + PLAIN + "# the end\n",
        "sep=;\narrival_s;tenant;duration_s\n0;zoë;1,5\n2,25;b;1.200\n",
        HEADER + '0,zoë,1.5\n2.25,b,"1,200"\n',
        "Duration (s),note,TENANT,Arrival\n1200,x,b,12.25\n1.5,,zoë,10\n",
        "arrival_ms,tenant,duration_ms\n1700000000000,zoë,1500\n1700000002250,b,1200000\n",
        HEADER + "2026-03-01T10:00:00+01:00,zoë,0:00:01.5\n2026-03-01 09:00:02.25,b,20m\n",
        HEADER + "13/03/2026 23:59:59,zoë,1.5\n14/03/2026 00:00:01.25,b,1200\n",
    ],
)
def test_exports_read_alike(read, data):
    assert read(data).tasks == TASKS


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("title\n" + PLAIN + "\n3,c,soon\n", "line 6: duration_s: 'soon' is not"),
        (PLAIN + "3,c,-1\n", "line 4: duration_s: '-1' must be"),
        (PLAIN + ",c,1\n", "line 4: arrival_s: the cell is empty"),
        (PLAIN + "3,5,c,1\n", "line 4: .* a decimal comma needs quotes"),
        (PLAIN + "2026-03-01,c,1\n", "line 4: .* mixes timestamps"),
        (HEADER + '0,a,"1,234"\n', "line 2: .* --decimal"),
        (HEADER + "01/02/2026 10:00,a,1\n", "line 2: .* --dates"),
        ("arrival_s,user,duration_s\n0,a,1\n", "no column is named tenant;"),
        (HEADER + "46094.375,a,1\n46094.3750578704,a,1\n", "line 3: .* day number"),
        (HEADER, "no rows"),
        ("# " + PLAIN, "no column is named arrival_s or"),
    ],
)
def test_a_bad_trace_says_where_and_why(read, data, message):
    with pytest.raises(TraceError, match=message):
        read(data)


@pytest.mark.parametrize("ending", ["", "\x1a"], ids=["plain", "DOS"])
@pytest.mark.parametrize("tenant", ["é", "Ã", "™", "ÿþ", "“€5”", "a\x07"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_one_short_row_keeps_its_tenant_in_any_encoding(read, encoding, tenant, ending):
    (task,) = read(f"{HEADER}0,{tenant},1\n{ending}".encode(encoding)).tasks
    assert task.tenant == tenant


def test_options_settle_what_is_ambiguous(read):
    trace = read(HEADER + '01/02/2026,a,"1,234"\n', mark="comma", order="dmy")
    assert (trace.begins_at_s, trace.tasks[0].duration_us) == (1_769_904_000, 1_234_000)


@pytest.mark.parametrize(
    ("choices", "data"),
    [
        (["tenant=groupId"], PLAIN.replace("tenant", "Group ID")),
        (["tenant=groupId"], PLAIN.replace("tenant", "groupId").replace(",", " ")),
        (["tenant=org"], "arrival,tenant,org,duration\n0,x,zoë,1.5\n2.25,y,b,1200\n"),
        (["tenant=queue"], PLAIN.replace("tenant", "queue")),
        (["duration=items"], PLAIN.replace("duration_s", "items")),
        (["duration_s=took_ms"], PLAIN.replace("duration_s", "took_ms")),
        (["duration_ms=took"], "arrival,tenant,took\n0,zoë,1500\n2.25,b,1200000\n"),
        (["duration=tookMs"], "arrival,tenant,tookMs\n0,zoë,1500\n2.25,b,1200000\n"),
        (["duration=tookms"], "arrival,tenant,took_ms\n0,zoë,1500\n2.25,b,1200000\n"),
        (["duration=durationms"], "arrival,tenant,durationms\n0,zoë,1500\n2.25,b,1200000\n"),
        (["duration=TTFBMs"], "arrival,tenant,TTFBMs\n0,zoë,1500\n2.25,b,1200000\n"),
        (["duration=took_µs"], "arrival,tenant,took_µs\n0,zoë,1500000\n2.25,b,1200000000\n"),
        (["tenant=_id"], "arrival,_id,id,duration\n0,zoë,x,1.5\n2.25,b,y,1200\n"),
        (["duration=took (min)"], "arrival,tenant,Took (min)\n0,zoë,0.025\n2.25,b,20\n"),
        (
            ["arrival=at_ns"],
            "at_ns,tenant,duration\n1700000000000000000,zoë,1.5\n1700000002250000000,b,1200\n",
        ),
    ],
)
def test_a_files_own_column_names_and_units(read, choices, data):
    assert read(data, names=ColumnNames(choices)).tasks == TASKS


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        (["tenant"], "as tenant=groupId, not 'tenant'"),
        (["tenant=#"], "as tenant=groupId"),
        (["tenent=org"], "'tenent' is not a field; did you mean"),
        (["tenant_ms=org"], "'tenant_ms' is not a field"),
        (["duration_weeks=took"], "'weeks' is not a unit; the units are: ns"),
        (["duration=a", "duration_ms=b"], "duration is given twice"),
        (["tenant=org"], "no column is named org; the file has 'arrival_s', 'tenant', "),
        (["cost=tokens"], "no column is named tokens;"),
    ],
)
def test_a_bad_column_choice_says_why(read, choices, message):
    with pytest.raises(ValueError, match=message):
        read(PLAIN, names=ColumnNames(choices))


def test_one_column_may_serve_two_fields(read):
    tasks = read(PLAIN, names=ColumnNames(["cost=duration_s"])).tasks
    assert tasks == [TASKS[0]._replace(cost=1.5), TASKS[1]._replace(cost=1200)]


def with_column(name, first="ann", second=""):
    return f"{HEADER.strip()},{name}\n0,zoë,1.5,{first}\n2.25,b,1200,{second}\n"


@pytest.mark.parametrize("nobody", ["", "NULL", "\\N"])
@pytest.mark.parametrize("member", ["ann", "Nan", "007", '"1,5"'])
@pytest.mark.parametrize(("name", "choices"), [("Member", []), ("User ID", ["member=userId"])])
def test_a_member_is_text(read, name, choices, member, nobody):
    tasks = read(with_column(name, member, nobody), names=ColumnNames(choices)).tasks
    assert tasks == [TASKS[0]._replace(member=member.strip('"')), TASKS[1]]


@pytest.mark.parametrize("name", ["user", "user_id", "member_id", "members"])
def test_no_other_column_is_taken_for_the_member(read, name):
    assert read(with_column(name)).tasks == TASKS


def test_a_member_column_that_names_the_tenant_names_no_member(read):
    assert (
        read(PLAIN.replace("tenant", "member"), names=ColumnNames(["tenant=member"])).tasks == TASKS
    )


def test_a_member_that_is_too_long_is_named_by_its_line(read):
    with pytest.raises(TraceError, match="line 2: member: a member id has at most"):
        read(with_column("member", "x" * 9999))


def test_rows_that_differ_only_by_member_have_one_order(read):
    header, rows = "arrival,tenant,duration,member\n", ["0,a,1,y\n", "0,a,1,\n", "0,a,1,x\n"]
    assert read(header + "".join(rows)) == read(header + "".join(reversed(rows)))


@pytest.mark.parametrize(
    ("name", "cell"),
    [("=1+1", "'=1+1"), ("'@a", "''@a"), ("-1+1", "'-1+1"), ("-100", "-100"), ("'t", "'t")],
)
def test_an_id_is_no_formula_and_reads_back(name, cell):
    assert (write_id(name), read_id(cell)) == (cell, name)
