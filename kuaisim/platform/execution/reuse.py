"""Which stored results are reused, and what the user is told about those from other code."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from kuaisim.core.plugins.data_files import changed_files
from kuaisim.core.seeding import digest
from kuaisim.platform.execution.trial_spec import TrialSpec, user_code
from kuaisim.platform.storage.layout import Document, TrialFolder
from kuaisim.platform.storage.provenance import CODE_TAG, VERSION_TAG, code_version
from kuaisim.policies.saved import policy_checksum

FILE_TAG = "kuaisim.file."
"""A run has a tag with this prefix for each data file that it read. Its value is the digest."""
_SAME_TRIAL = ("simulator_checksum", "task", "algorithm", "seed")
"""A stored trial that shares these with a pending one counts as its earlier version."""
_SAME_WORK = ("env", "settings", "user_steps", "evaluation", "plugin_sources", "revisions")


def is_reusable(spec: TrialSpec, folder: TrialFolder) -> bool:
    if spec.is_always_evaluated:
        return False
    return folder.result() is not None and not files_changed_since(folder)


def record_start(folder: TrialFolder, checksum: str) -> None:
    """Store the checksum of the policy that a trial starts from.

    A label's policy cannot be part of the id, because it is known only once that label has trained.
    """
    _start_document(folder).write(checksum=checksum)


def has_other_start(folder: TrialFolder, start: TrialFolder) -> bool:
    """Whether the trial began with another policy than the finished trial `start` now has."""
    stored = _start_document(folder).read("checksum")
    return stored is not None and stored["checksum"] != policy_checksum(start.checked_policy())


def _start_document(folder: TrialFolder) -> Document:
    return Document(
        folder.path / "start.json", "start", f"Delete {folder.path} to redo that trial."
    )


def record_files(folder: TrialFolder, files: Mapping[str, str]) -> None:
    """Store the digests of the data files that a trial's plug-ins have read.

    They cannot be part of its id, because they are known only once it runs.
    """
    recorded = _recorded_files(folder) if files else {}
    # A trial that has read two versions of a file keeps the first, and so counts as out of date.
    if files.keys() - recorded.keys():
        _files_document(folder).write(files={**files, **recorded})


def files_changed_since(folder: TrialFolder) -> list[str]:
    """Return the data files that have changed since the trial's plug-ins read them."""
    return list(changed_files(_recorded_files(folder)))


def file_tags(folder: TrialFolder) -> dict[str, str]:
    """Return the tags by which a report tells apart the runs of two versions of a data file."""
    files = _recorded_files(folder).items()
    return {FILE_TAG + digest(file)[:16]: content for file, content in files if content}


def changed_file_notes(files: Iterable[str]) -> list[str]:
    return [
        f"{file} has changed since a plug-in read it, so the results that depend on it are redone."
        for file in sorted(set(files))
    ]


def _recorded_files(folder: TrialFolder) -> dict[str, str]:
    stored = _files_document(folder).read("files")
    return dict(stored["files"]) if stored else {}


def _files_document(folder: TrialFolder) -> Document:
    return Document(
        folder.path / "files.json", "files", f"Delete {folder.path} to redo that trial."
    )


def is_other_code(origin: Mapping[str, str]) -> bool:
    """Whether the result with these tags came from other code than the code that is running."""
    return origin.get(CODE_TAG) != code_version()


def other_code_notes(what: str, origins: Sequence[Mapping[str, str]], hint: str) -> list[str]:
    """Warn of reused results from other code. `origins` has their tags, and `what` names them."""
    others = [origin for origin in origins if is_other_code(origin)]
    if not others:
        return []
    versions = {
        f"kuaisim {tags[VERSION_TAG]}, {tags[CODE_TAG]}" if VERSION_TAG in tags else "not recorded"
        for tags in others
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
    if not revised:  # Return before `stored` reads every result in storage.
        return []
    notes: list[str] = []
    for old in stored:
        for spec in revised.get(tuple(old[key] for key in _SAME_TRIAL), ()):
            notes += _change_notes(old, spec)
    return list(dict.fromkeys(notes))


def _change_notes(old: Mapping[str, Any], spec: TrialSpec) -> Iterator[str]:
    hint = "`kuaisim report --all` still shows them."
    for part, revision in spec.identity.get("revisions", {}).items():
        before = old.get("revisions", {}).get(part, 1)
        if before != revision:
            subject = {"algorithm": spec.algorithm, "task": f"the {spec.task} task"}
            yield (
                f"The revision of {subject.get(part, 'the metrics')} has gone from {before} to "
                f"{revision}, so trials are run again and earlier results not reused. {hint}"
            )
    before_names = user_code(old)
    for key, name in user_code(spec.record).items():
        changed = old["plugin_sources"].get(key) != spec.plugin_sources[key]
        if changed and before_names.get(key) == name:
            yield f"{name} has changed, so its earlier results are not reused. {hint}"
    record = json.loads(json.dumps(spec.record))
    has_same_start = old.get("execution", {}).get("init") == spec.execution.get("init")
    if has_same_start and all(_agrees(old.get(key), record[key]) for key in _SAME_WORK):
        yield (
            f"This release, or these resources, run or identify {spec.algorithm} in another way, "
            f"so its earlier results are not reused. {hint}"
        )


def _agrees(old: object, new: object) -> bool:
    """Compare what a stored record has, since it lacks the settings that were added later."""
    if isinstance(old, dict) and isinstance(new, dict):
        return all(key in new and _agrees(value, new[key]) for key, value in old.items())
    return old == new
