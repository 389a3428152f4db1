"""Judges a GGUF and its projector by what the model said of our pictures."""

from jobs.graphs.runtimes import Evidence
from jobs.releases.gates import Judged, not_run, verdict
from jobs.releases.manifest import Check, Reply, RuntimeRecord
from workers.runtimes.pictures import QUESTION, names
from workers.stages.verify import LlamaCppTrial


def _picture_check(trial: LlamaCppTrial) -> Check:
    if trial.picture_error:
        return verdict("picture", False, trial.picture_error)
    if not trial.sights:
        return not_run("picture", "The projector loads, and takes no pictures.")
    *others, (colour, last) = trial.sights.items()
    said = f"Shown a {colour} rectangle, it calls its colour {last.shown.strip()!r}"
    if names(last.shown, colour):
        return verdict("picture", True, f"{said}.")
    if last.answers_from_words:
        return verdict("picture", False, f"{said}, though it answers rightly from words.")
    # The model cannot answer such a question at all, so it only has to tell the pictures apart.
    if any(odds is None for sight in trial.sights.values() for _, odds in sight.first_token):
        return verdict("picture", False, "Its predictions after a picture are not finite.")
    if any(other.first_token == last.first_token for _, other in others):
        return verdict("picture", False, "It predicts exactly the same after pictures of two colours.")
    detail = "It gives no short answer, even from words. Its predictions differ with the picture's colour."
    return verdict("picture", True, detail)


def with_pictures(checks: list[Check], record: RuntimeRecord | None, evidence: Evidence | None) -> Judged:
    """Adds the check, and the replies, to what the runtime made of the language model alone."""
    trial = evidence and evidence.trial
    if not (record and isinstance(trial, LlamaCppTrial)):
        why_not = "It does not load in llama.cpp." if trial else checks[0].detail
        return [*checks, not_run("picture", why_not)], record
    replies = [
        Reply(prompt=f"[a {colour} rectangle] {QUESTION}", text=sight.shown, stopped=sight.stopped)
        for colour, sight in trial.sights.items()
    ]
    return [*checks, _picture_check(trial)], record.model_copy(update={"replies": record.replies + replies})
