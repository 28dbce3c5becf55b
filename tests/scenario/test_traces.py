"""Reading failure traces, and mapping them onto a job."""

import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import SHARED_DATA
from trainquake import BadInput, HostLoss, Job, Kill, Scenario
from trainquake.scenario.plan import make_plan
from trainquake.scenario.traces import Outage, read_trace

needs_the_data = pytest.mark.skipif(not SHARED_DATA.is_dir(), reason="the traces are not part of the project")
INFINITEHBD, BAMBOO = SHARED_DATA / "infinitehbd/fault_trace.json", SHARED_DATA / "bamboo/p3-trace.csv"
EXPECTED = [Outage(0, "a", 90), Outage(86400 * 13, "b", 86400 * 13 + 3600)]


@pytest.fixture
def read(tmp_path):
    def from_text(text, encoding="utf-8", **options):
        (tmp_path / "trace").write_bytes(text.encode(encoding))
        return read_trace(tmp_path / "trace", **options)

    return from_text


@needs_the_data
def test_the_infinitehbd_trace_is_read_whole():
    outages = read_trace(INFINITEHBD)
    assert (len(outages), len({each.node for each in outages})) == (584, 231)
    assert all(each.end >= each.start for each in outages)
    assert sum(each.end == each.start for each in outages) == 14
    assert outages[0].start == pytest.approx(3.8955 * 86400)


@needs_the_data
def test_the_bamboo_trace_is_read_whole():
    outages = read_trace(BAMBOO)
    assert len(outages) == 167
    assert (outages[0].start, outages[0].end, outages[-1].start) == (2040, 2580, 40920)


@needs_the_data
@pytest.mark.parametrize(("path", "count"), [(INFINITEHBD, 584), (BAMBOO, 167)])
def test_a_plan_accounts_for_every_fault_of_a_trace(path, count):
    plan = make_plan(Scenario(job=Job(replicas=32), faults=[Kill(trace=path)]), time_scale=1000)
    (note,) = plan.notes
    assert f"{count} faults" in note
    assert f"{len(plan.occurrences)} replayed, {count - len(plan.occurrences)} fell on a replica" in note
    assert plan.occurrences[-1].at < plan.job.duration


@pytest.mark.parametrize(
    "text",
    [
        "time,node,duration\n0,a,90\n1123200,b,3600\n",
        "Outages, spring\n\n;;\nHost;Start;Downtime (min)\r\n"
        "A;01.03.2026 00:00;1,5\r\n;;\r\nB;14.03.2026 00:00;60\r\n",
        "NODE_ID\tSTART_TIME\tEND_TIME\n"
        "b\t3/14/2026 12:00 AM\t3/14/2026 1:00 AM\na\t3/1/26 0:00\t3/1/26 0:01:30",
        "node|date|time|duration|note\na|2026-03-01|00:00|1m30s|x\nb|14 March 2026|00:00|1:00:00|\n",
        'timestamp,server,duration\n"Mar 1, 2026",a,90s\n2026-03-14T02:00:00+02:00,b,1h\n',
        "time host event\n1772323200 a DOWN\n1772323290 a up\n1773446400 b down\n1773450000 b up\n",
        "# exported\ntime;node;duration\n0;a;90,0\n1.123.200;b;3.600\n",
        "[Cluster A] outages\nStartTime,NodeId,DurationMinutes\n0,a,1.5\n1123200,b,60\n",
        "Date,Start,End,Node\n2026-03-01,00:00,00:01:30,a\n2026-03-14,00:00,01:00,b\n",
        "time,node,event,duration\n0,a,down,\n90,a,up,90\n1123200,b,down,\n1126800,b,up,3600\n",
        "sep=;\ntime_days;node;duration_s\n0;a;90\n13;b;3600\n",
        "0,remove,a\n90000,add,c\n1123200000,Remove,b\n1126800000,add,d\n",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_tables_as_people_save_them(read, text, encoding):
    assert read(text, encoding) == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_name_with_an_accent_is_read_in_a_spreadsheet_s_encoding_too(read, encoding):
    assert [outage.node for outage in read("time,node\n1,nœud-é\n", encoding)] == ["nœud-é"]


def test_dates_that_could_be_read_two_ways_need_to_be_told(read):
    text = "time,node\n01/02/2026,a\n02/03/2026,b\n"
    with pytest.raises(BadInput, match=r"line 2: .* two ways; set trace_dates"):
        read(text)
    assert [read(text, dates=order)[1].start / 86400 for order in ("day-first", "month-first")] == [29, 32]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("time,node\n1,a\n\nsoon,b\n", "line 4: 'soon' is not a time"),
        ("time,node\n1,a\n2,\n", "line 3: has no node"),
        ("time,node,end\n5,a,4\n", "line 2: ends before it starts"),
        ("time,node\n1,5,a\n", "line 2: has 3 cells"),
        ("time,node\n5,a\n2026-03-01,b\n", "line 3: mixes dates"),
        ("time,node\n2026-03-01 10:00 PST,a\n", "line 2: .* time zone by name"),
        ("0,add,a\n5,explode,a\n", "line 2: has the event 'explode'"),
        ("time,node\n#DIV/0!,a\n", "line 2: '#DIV/0!' is not a time"),
        ("time,node\n46082.33,a\n", "line 2: .* a spreadsheet's number for a date"),
        ("time;node\n1.500;a\n", "line 2: 1.500 could have a decimal mark or a thousands one"),
        ("time,node,status\n1,a,failed\n2,b,resolved\n", "line 3: ends an outage of 'b'"),
        ("time_min,node\n1772323200,a\n", "line 2: .* thousands of years"),
        ("a,b\n1,2\n", "has no header with a time and a node"),
        ("time,node\n", "has no faults"),
        (
            '[\n{"node_id": "a", "event_time": 1, "event_type": "fault_start"},\n{"node_id": "a"}]',
            "line 3: .* no event_time",
        ),
        ('[\n{"node_id": }]', "line 2: is not valid JSON"),
    ],
)
def test_a_bad_row_is_named_by_its_line(read, text, message):
    with pytest.raises(BadInput, match=message):
        read(text)


@given(
    st.lists(st.tuples(st.integers(0, 999), st.integers(0, 9), st.integers(0, 200)), min_size=1),
    st.integers(1, 3),
)
def test_a_replay_keeps_to_the_cap_and_never_hits_a_replica_that_is_down(tmp_path_factory, rows, cap):
    path = tmp_path_factory.mktemp("trace") / "trace.csv"
    path.write_text("time,node,duration\n" + "".join(f"{at},n{node},{length}\n" for at, node, length in rows))
    scenario = Scenario(
        job=Job(replicas=4), faults=[HostLoss(trace=path, duration="trace")], schedule={"max_down": cap}
    )
    plan = make_plan(scenario, time_scale=10)
    assert plan == make_plan(scenario, time_scale=10)
    assert plan.occurrences[0].at == min(rows)[0] / 10
    for index, each in enumerate(plan.occurrences):
        down = [other.replica for other in plan.occurrences[:index] if other.at + other.duration > each.at]
        assert each.replica not in down
        assert len(down) < cap
        assert plan.fault_of(index).label() == f"host-loss(replica:{each.replica})"


SACCTMGR = [
    ["Cluster", "NodeName", "TimeStart", "TimeEnd", "State", "Reason", "User"],
    ["mi300", "", "2026-02-01T00:00:00", "Unknown", "", "Cluster Registered TRES", ""],
    ["mi300", "a", "2026-03-01T00:00:00", "2026-03-01T00:01:30", "DOWN*", "Not responding", "slurm(64030)"],
    ["mi300", "b", "2026-03-14T00:00:00", "2026-03-14T01:00:00", "DRAIN", "ECC, again", "root(0)"],
]


def test_sacctmgr_in_each_of_its_layouts(read):
    padded = [" ".join(cell.rjust(24) for cell in row) for row in SACCTMGR]
    padded.insert(1, " ".join(["-" * 24] * 7))
    for lines in (padded, map("|".join, SACCTMGR), ("|".join([*row, ""]) for row in SACCTMGR)):
        assert read("\n".join(lines)) == EXPECTED


@pytest.mark.parametrize(
    ("cell", "hours"),
    [
        ("2026-03-01 11:00 UTC+2", 9),
        ("2026-03-01 11:00 GMT-03:30", 14.5),
        ("2026-03-01 11:00:00 +0200", 9),
        ("2026-03-01T11:00:00.000Z", 11),
        ("Sun Mar  1 11:00:00 UTC 2026", 11),
        ("1 March 2026 11:00 PM", 23),
        ("2026/03/01 12:30 am", 0.5),
        ("20260301T110000Z", 11),
    ],
)
def test_a_time_is_read_with_its_zone(read, cell, hours):
    assert read(f"time,node\n2026-03-01 00:00 UTC,a\n{cell},b\n")[1].start == hours * 3600


@pytest.mark.parametrize(
    ("header", "cell", "seconds"),
    [
        ("Duration", "2-03:00:05", 2 * 86400 + 3 * 3600 + 5),
        ("Elapsed", "00:10:00", 600),
        ("Duration (h)", "1:30", 5400),
        ("Duration (min)", "1:30", 90),
    ],
)
def test_durations_as_clocks(read, header, cell, seconds):
    assert read(f"Start|NodeList|{header}\n2026-03-01T00:00:00|a|{cell}\n") == [Outage(0, "a", seconds)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("time,node\n26-03-01 08:00,a\n26-03-02 08:00,b\n", "line 2: .* two ways"),
        ("time,node\n01/02/03,a\n", "line 2: .* three ways"),
        ("time,node\n01-Mar-26,a\n", "line 2: .* two ways"),
        ("time,node\n14/03/2026,a\n03/15/2026,b\n", "line 3: .* in another order"),
        ("Date,Time,Host\n2026-03-01,0830,a\n", "line 2: the columns 'Date' and 'Time'"),
        ("Logged on,Time,Host\n2026-03-01,08:30,a\n", "line 2: the columns 'Logged on' and 'Time'"),
        ("Date,Time of day,Host\n2026-03-01,08:30,a\n", "line 2: the columns 'Time of day' and 'Date'"),
        ("Date,Time,Host\n2026-03-01,08:30,a\n2026-03-02,0830,b\n", "line 3: mixes dates"),
        ("time,tz,node\n2026-03-01 08:30,Europe/Oslo,a\n", "line 2: .* time zone by name"),
        ("time,node,duration\n0,a,1:30\n", "line 2: 1:30 could be hours and minutes"),
        ("time,node\n2026-03-01 25:00,a\n", "line 2: .* is not a time"),
        ("time,node\n0,gpu-[02-04]\n", "line 2: .* is several nodes"),
        ("time,node\n0,gpu-node-0+\n", "line 2: the name .* was cut short"),
    ],
)
def test_what_could_be_misread_is_refused(read, text, message):
    with pytest.raises(BadInput, match=message):
        read(text)


def test_a_short_year_is_read_once_the_order_is_given(read):
    text = "time,node\n26-03-01,a\n27-03-01,b\n"
    assert read(text, dates="day-first")[1].start == 86400


def test_a_large_trace_is_read_or_refused_in_time(read):
    began, count = time.monotonic(), 50_000
    falls = [f"{n},remove,old{n}\n" for n in range(count)]
    rises = [f"{count + n},add,new{n}\n" for n in range(count)]
    assert read("".join(falls + rises))[-1].end == pytest.approx((2 * count - 1) / 1000)
    with pytest.raises(BadInput, match="more than the limit of 200,000 lines"):
        read("time,node\n" + "2026-03-01 08:00,a\n" * 800_000)
    with pytest.raises(BadInput, match="line 2: is longer than the limit"):
        read("time,node\n" + "1," * 8_000_000)
    assert time.monotonic() - began < 40
