IMPORT = ["0,a,10,,,,importer"] * 10 + ["1,a,1,,,,ann"]


def by_member(run):
    return {own["member"]: own["figures"] for own in run["members"]["top"]}


def test_a_member_passes_a_colleagues_import_but_not_under_fifo(runs):
    fifo, fair = runs(IMPORT)
    assert [by_member(run)["ann"]["wait"]["max"] for run in (fifo, fair)] == [99, 9]
    members = fair["members"]
    assert (members["count"], members["wait_falls"], members["wait_rises"]) == (2, 1, 1)
    assert members["groups"]["others"] == by_member(fair)["ann"]


def test_members_can_be_ignored(runs):
    fifo, fair = runs(IMPORT, options=["--json", "--no-members"])
    assert (fair["members"], fair["tenants"]) == (None, fifo["tenants"])


def test_a_stock_list_has_no_members(runs):
    policy = "queues.celery.enabled = false\ndefaults.member_max_queued = 1"
    fifo, stock = runs(IMPORT, policy)
    assert stock["members"] == fifo["members"]


def test_a_members_bounds_apply(runs):
    policy = "[defaults]\nmember_max_queued = 3\nmember_max_running = 1"
    fifo, fair = runs([*IMPORT, "2,a,1"], policy, slots=3)
    importer = by_member(fair)["importer"]
    assert (importer["refused_by"], importer["wait"]["max"]) == ({"member_full": 7}, 20)
    assert by_member(fair)[None]["wait"]["max"] == 0
    assert (fifo["idle"]["slot_seconds"], by_member(fifo)["importer"]["ran"]) == (0, 10)


def test_the_output_does_not_grow_with_the_members(command, runs):
    rows = [f"0,a,{1 + (number == 7)},,,,[red]u{number}" for number in range(200)]
    members = runs(rows, options=["--json", "--top", "2"])[1]["members"]
    assert (members["count"], len(members["top"])) == (200, 2)
    table = command(rows, options=["--top", "1"]).output
    assert (table.count("a / [red]u"), table.count("a / [red]u7 ")) == (1, 1)
    assert "199 others" in table
