"""Telling the user which stored results came from other code, and whether they are reused."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from kuaisim.platform.execution.identity import user_code
from kuaisim.platform.execution.trial_spec import TrialSpec
from kuaisim.platform.storage.provenance import CODE_TAG, VERSION_TAG, code_version

_SAME_TRIAL = ("simulator_checksum", "task", "algorithm", "seed")


def is_other_code(origin: Mapping[str, str]) -> bool:
    return origin.get(CODE_TAG) != code_version()


def other_code_notes(what: str, origins: Sequence[Mapping[str, str]], hint: str) -> list[str]:
    """Warn of reused results from other code. `origins` has their tags, and `what` names them."""
    if not (others := [origin for origin in origins if is_other_code(origin)]):
        return []
    versions = {
        f"kuaisim {it[VERSION_TAG]}, {it[CODE_TAG]}" if VERSION_TAG in it else "not recorded"
        for it in others
    }
    return [
        f"{len(others)} of the {len(origins)} reused {what} came from other code "
        f"({'; '.join(sorted(versions))}). The running code is {code_version()}. "
        f"If the difference could change the results, {hint}."
    ]


def superseded_notes(
    stored: Iterable[Mapping[str, Any]], pending: Sequence[TrialSpec]
) -> list[str]:
    """Explain why the `pending` trials cannot reuse the `stored` trials that resemble them."""
    revised: dict[tuple[Any, ...], list[TrialSpec]] = {}
    for spec in pending:
        if spec.plugin_sources or "revisions" in spec.identity:
            revised.setdefault(tuple(getattr(spec, key) for key in _SAME_TRIAL), []).append(spec)
    notes = (
        note
        for old in (stored if revised else ())
        for spec in revised.get(tuple(old[key] for key in _SAME_TRIAL), ())
        for note in _differences(old, spec)
    )
    return list(dict.fromkeys(notes))


def _differences(old: Mapping[str, Any], spec: TrialSpec) -> Iterator[str]:
    hint = "`kuaisim report --all` still shows them."
    for part, revision in spec.identity.get("revisions", {}).items():
        if (before := old.get("revisions", {}).get(part, 1)) != revision:
            subject = {"algorithm": spec.algorithm, "task": f"the {spec.task} task"}
            yield (
                f"The revision of {subject.get(part, 'the metrics')} has gone from {before} to "
                f"{revision}, so trials are run again and earlier results not reused. {hint}"
            )
    before_names = user_code(old)
    for key, name in user_code(spec.description).items():
        changed = old["plugin_sources"].get(key) != spec.plugin_sources[key]
        if changed and before_names.get(key) == name:
            yield f"{name} has changed, so its earlier results are not reused. {hint}"
