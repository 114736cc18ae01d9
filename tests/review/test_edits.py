"""An edit is held to its job's type and checks, whether or not the client has the job's code."""

import json

import pytest

from redraft import BrokenChecks, InvalidInput
from tests.support.listings import blurb, listing

GOOD = {"title": "A mug", "bullets": ["Steel"]}
ONCE = {"max_attempts": 1, "review_below": 1}


@pytest.fixture(params=["with the code", "without"])
def client(request, shop, without_code):
    return shop.client if request.param == "with the code" else without_code


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (42, "needs the fields title, bullets"),
        ("42", "needs the fields title, bullets"),
        ({"titel": "A mug", "bullets": []}, "'title' is a required"),
        (GOOD | {"tnoe": "warm"}, "'tnoe' was unexpected"),
        (GOOD | {"stars": 6}, "stars: 6 is greater"),
        (GOOD | {"bullets": "Steel"}, "bullets: 'Steel' is not"),
        ({"title": " ", "bullets": []}, "empty"),
        ("", "empty"),
    ],
)
def test_an_edit_that_does_not_fit_is_refused_with_the_fields_name(shop, client, edit, named):
    waiting = shop.run(listing, {"name": "mug"})
    with pytest.raises(InvalidInput, match=named):
        client.approve(waiting.session_id, edit=edit)
    assert client.get(waiting.session_id).revision == waiting.revision


@pytest.mark.parametrize("edit", [42, {"a": 1}, " \n"])
def test_a_text_job_takes_only_text(shop, client, edit):
    with pytest.raises(InvalidInput):
        client.approve(shop.run(blurb, {"name": "mug"}).session_id, edit=edit)


def test_broken_checks_are_named_and_can_be_overruled(shop, client):
    id, edit = shop.run(blurb, {"name": "mug"}).session_id, "A mug, guaranteed."
    for overrule in (False, ["another"]):
        with pytest.raises(BrokenChecks) as refused:
            client.approve(id, edit=edit, overrule=overrule)
    assert [*refused.value.faults] == ["excludes:guaranteed"]
    approved = client.approve(id, edit=edit, overrule=refused.value.faults)
    assert (approved.output, approved.interactions[0].overruled) == (edit, ("excludes:guaranteed",))


def test_with_the_code_the_validators_and_the_checks_of_this_input_apply(shop):
    id = shop.run(listing, {"name": "mug"}).session_id
    with pytest.raises(InvalidInput, match=r"title: .*capitals"):
        shop.client.approve(id, edit=GOOD | {"title": "A MUG"})
    approved = shop.client.approve(id, edit=json.dumps(GOOD | {"title": "A jug"}), overrule=True)
    assert (approved.output["tone"], approved.interactions[0].overruled) == (
        "plain",
        ("contains:mug",),
    )


def test_the_fields_of_a_job_file_are_a_type_too(shop, client):
    given = {"prompt": "p", "fields": {"title": {"max_chars": 5}, "bullets": {"items": 1}}}
    id = shop.run("generate", given, policy=ONCE, replies=[GOOD | {"title": "Too long"}]).session_id
    with pytest.raises(InvalidInput, match="'titel' was unexpected"):
        client.approve(id, edit={"titel": "Mug", "bullets": ["a"]})
    assert client.approve(id, edit=GOOD, overrule=False).output == GOOD


def test_a_draft_that_is_json_in_a_text_stays_one(shop, client):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    given = {"prompt": "p", "json_schema": schema}
    id = shop.run("generate", given, policy=ONCE, replies=['{"n": "x"}']).session_id
    with pytest.raises(InvalidInput, match="n: 'y' is not"):
        client.approve(id, edit='{"n": "y"}')
    assert client.approve(id, edit={"n": 1}).output == '{"n": 1}'
