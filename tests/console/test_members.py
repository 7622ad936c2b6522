def test_every_member_with_work_is_listed_and_can_be_searched_for(desk, reader):
    desk.setup({"defaults": {"member_max_running": 1}})
    names = [f"user [{number}]*" for number in range(60)]
    desk.send("acme", 3, member="first")
    desk.start()
    for name in names:
        desk.send("acme", member=name)
    desk.send("acme", member="later", countdown=99)
    desk.now += 4
    viewer, where = reader(), {"tenant": "acme", "queue": "celery"}

    link = viewer.get("tenant", id="acme").link("See them all")
    pages = viewer.all_pages("members", "tbody th", **where)

    assert viewer.open(link).texts("h1") == ["Members"]
    assert len(pages) > 1
    assert sorted(name for page in pages for name in page) == sorted([*names, "first", "later"])
    for text, row in {
        "[7]*": ["Waits for its turn", "1", "0", "4s"],
        "fir": ["At member_max_running", "2", "1", "–"],  # noqa: RUF001
        "later": ["Waits for a time, a key or a resource", "1", "0", "–"],  # noqa: RUF001
    }.items():
        assert viewer.get("members", q=text, **where).texts("tbody td") == row
    assert "No member matches" in viewer.get("members", q="nobody", **where).text
    assert "start from its first page" in viewer.get("members", 400, after="x", **where).text


def test_a_search_of_members_ignores_case_and_how_names_are_stored(desk, reader):
    desk.setup()
    for name in ("Ann Lee", "room 20", "Émile"):
        desk.send("acme", member=name)
    for text, names in {"aNN": ["Ann Lee"], "20": ["room 20"], "émi": ["Émile"]}.items():
        page = reader().get("members", tenant="acme", queue="celery", q=text)
        assert page.texts("tbody th") == names
