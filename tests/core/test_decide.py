from dataclasses import FrozenInstanceError
from fractions import Fraction

import pytest
from hypothesis import given, strategies as st

from redraft import Backoff, Plateau, Policy, Reason, Relax, Score, Status
from redraft.core.change import Change, Finish, NewAttempt, Queue, Timer
from redraft.core.decide import decide, tally
from redraft.core.progress import Progress
from redraft.core.score import Assessment, Mark, Tier, combine

shares = st.integers(0, 100).map(lambda n: n / 100)
policies = st.builds(
    Policy,
    threshold=shares,
    max_attempts=st.integers(1, 8),
    relax=st.none() | st.builds(Relax, step=shares, floor=shares),
    plateau=st.none() | st.builds(Plateau, min_gain=shares, patience=st.integers(1, 3)),
    review_below=st.none() | shares,
)
drafts = st.lists(
    st.builds(Assessment, st.sampled_from([*Tier, Tier.SOUND, Tier.SOUND]), shares),
    min_size=8,
    max_size=8,
)


def exactly(number):
    return Fraction(round(number * 100), 100)


def play(policy, assessments):
    progress = Progress()
    for count, assessment in enumerate(assessments, 1):
        progress = tally(policy, progress, assessment)
        decision = decide(policy, progress)
        yield assessments[:count], progress, decision
        if decision.status != "waiting":
            return
    raise AssertionError("The session never ended.")


@given(policies, st.integers(1, 50))
def test_the_bar_falls_by_exact_steps_between_the_floor_and_the_threshold(policy, attempt):
    expected = exactly(policy.threshold)
    if policy.relax:
        lowered = expected - (attempt - 1) * exactly(policy.relax.step)
        expected = min(expected, max(lowered, exactly(policy.relax.floor)))
    assert policy.bar(attempt) == float(expected)


@given(policies, drafts)
def test_a_session_passes_exactly_when_a_sound_draft_meets_the_current_bar(policy, assessments):
    for seen, progress, decision in play(policy, assessments):
        meets = any(
            each.tier is Tier.SOUND and each.score >= policy.bar(len(seen)) for each in seen
        )
        assert (decision.status == "passed") == meets
        assert len(seen) <= policy.max_attempts
        assert progress.best.number == 1 + [each.rank for each in seen].index(
            max(each.rank for each in seen)
        )


@pytest.mark.parametrize(
    ("scores", "review_below", "status"),
    [
        ([0.2, 0.4], None, "exhausted"),
        ([0.2, 0.4], 0.5, "paused"),
        ([0.5, 0.1], 0.5, "exhausted"),  # the best counts, not the last, and 0.5 is not below
        ([0.0, 0.0], 0.0, "exhausted"),
        ([0.2, 0.8], 0.9, "passed"),  # what passes is never reviewed
    ],
)
def test_a_session_that_does_not_pass_pauses_when_its_best_is_under_review_below(
    scores, review_below, status
):
    policy = Policy(threshold=0.8, max_attempts=2, review_below=review_below)
    *_, (_, _, decision) = play(policy, [Assessment(Tier.SOUND, score) for score in scores])
    assert decision.status == status


@given(
    st.builds(Plateau, min_gain=shares, patience=st.integers(1, 3)),
    st.lists(shares.filter(lambda s: s < 1), min_size=8, max_size=8),
)
def test_a_plateau_is_too_little_gain_over_the_last_few_attempts(plateau, scores):
    policy = Policy(threshold=1, max_attempts=8, plateau=plateau)
    for seen, _, decision in play(policy, [Assessment(Tier.SOUND, score) for score in scores]):
        before = scores[: max(0, len(seen) - plateau.patience)]
        flat = bool(before) and exactly(max(scores[: len(seen)])) - exactly(max(before)) < exactly(
            plateau.min_gain
        )
        assert (decision.reason == "plateau") == (flat and len(seen) < 8)


@given(st.integers(1, 10**6), st.floats(0, 1))
def test_backoff_grows_to_its_ceiling_within_its_jitter(failures, luck):
    base = min(2 ** min(failures - 1, 10), 60)
    assert 0.9 * base - 1e-9 <= Backoff().delay(failures, luck) <= 1.1 * base + 1e-9
    assert Backoff(initial=0).delay(failures, luck) == 0


@given(shares, st.lists(st.floats(0.01, 100), min_size=1, max_size=9))
def test_equal_scores_average_to_themselves_whatever_the_weights(score, weights):
    marks = [Mark(str(n), Score(score), weight) for n, weight in enumerate(weights)]
    assert combine([], marks, has_others=True).score == score


def test_a_failed_gate_scores_the_share_that_held_or_zero_beside_other_scorers():
    gates = [Mark("a", Score(True)), Mark("b", Score(False))]
    assert combine(gates, [], has_others=False).rank == (Tier.GATE_FAILED, 0.5)
    assert combine(gates, [], has_others=True).rank == (Tier.GATE_FAILED, 0)
    assert combine(gates[:1], [], has_others=False).rank == (Tier.SOUND, 1)


@pytest.mark.parametrize(
    "write",
    [
        lambda: Finish(Status.PAUSED, Reason.REVIEW),
        lambda: Queue(Timer(1)),
        lambda: Queue(timer=Timer(1)),
        lambda: Change(Queue(), attempt=NewAttempt(draft='"a draft with no attempt"')),
        lambda: setattr(Change(Queue()), "best", '"patched"'),
    ],
)
def test_a_change_cannot_be_patched_or_mix_what_does_not_go_together(write):
    with pytest.raises((TypeError, ValueError, FrozenInstanceError)):
        write()
