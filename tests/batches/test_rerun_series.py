"""Any series of second runs ends with verdicts that agree with the present rules."""

import json

import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

from redraft import Policy
from tests.support.shop import Shop, listing, product

CHANGES = st.one_of(
    st.tuples(
        st.just("excludes"),
        st.sets(st.sampled_from(["cheap", "shiny", "home", "very"])).map(sorted),
    ),
    st.tuples(st.just("rubric"), st.sampled_from([None, "Bold.", "Anything."])),
    st.tuples(st.just("threshold"), st.sampled_from([0.6, 0.8, 0.95])),
    st.tuples(st.just("max_attempts"), st.integers(1, 3)),
    st.tuples(st.just("review_below"), st.sampled_from([None, 0.85])),
    st.tuples(st.just("name"), st.sampled_from(["thing", "other"])),
    st.tuples(st.just("notes"), st.sampled_from("ab")),
    st.tuples(st.just("edit"), st.none()),
    st.tuples(st.just("cancel"), st.none()),
)


@pytest.mark.long
@settings(
    max_examples=20,
    deadline=None,
    derandomize=True,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.lists(st.tuples(CHANGES, st.booleans(), st.booleans()), min_size=2, max_size=8))
def test_any_series_of_changes_ends_with_verdicts_that_agree_with_the_present_rules(
    new_harness, series
):
    shop, edited = Shop(new_harness(), at_hand=True), set()
    shop.rows = [product(n) for n in (0, 1, 3, 5, 15)]
    shop.run()
    for (what, value), shop.at_hand, has_budget in series:
        if what == "edit":
            for waiting in shop.client.inbox(limit=1):
                shop.client.approve(
                    waiting.session_id, edit=f"My very own {waiting.input['name']}."
                )
                edited.add(waiting.key)
        elif what == "cancel":
            shop.batch.cancel()
        elif what in ("name", "notes"):
            shop.rows = [
                row | {what: f"{value}{row['id']}"} if row["id"] % 3 == 0 else row
                for row in shop.rows
            ]
        else:
            (shop.policy if what in Policy.model_fields else shop.checks)[what] = value
        shop.run(budget_tokens=10**9 if has_budget else 1)
        assert all(each.output for each in shop.results)
    shop.run(budget_tokens=10**9)
    policy = Policy(**shop.policy)
    for row, result in zip(shop.rows, shop.results, strict=True):
        if result.key in edited:
            assert result.output.startswith("My very own")
            assert result.reason == "review" or (
                result.reason == "approved" and row["name"] in result.output
            )
            continue
        clean = not any(word in result.output for word in shop.checks.get("excludes", ()))
        brief = {"task": row["name"], "draft": result.output, "rubric": shop.checks.get("rubric")}
        score = json.loads(listing(json.dumps(brief)))["score"] if brief["rubric"] else 1
        assert row["name"] in result.output
        assert result.passed == (clean and score >= policy.threshold)
        assert result.passed or result.attempts_exhausted
        assert (result.reason == "review") == (
            not result.passed and result.score < (policy.review_below or 0)
        )
    before = shop.shown
    assert (shop.run(), shop.shown) == ((0, 0), before)
