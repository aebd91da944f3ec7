"""Guessing a log's behaviours, and which of them is the reward.

A column is a behaviour without doubt only if its name and its values both say so. It is left out
without doubt only if its name does not say so, and its values show that it is none. Every other
column is a doubt.
"""

from typing import NamedTuple

from kuaisim.core.errors import InputError
from kuaisim.data.behaviours import MAX_BEHAVIOURS, check_count
from kuaisim.data.custom.conditions import equals, parse_amount, parse_condition
from kuaisim.data.custom.description import Description
from kuaisim.data.dataset import DAY_MS
from kuaisim.data.files.kinds import LABEL, NUMBER, is_missing_value
from kuaisim.data.files.sources import plain_name
from kuaisim.data.files.table import Column, InputTable
from kuaisim.data.guessing import shapes
from kuaisim.data.guessing.columns import free_columns
from kuaisim.data.guessing.draft import Draft
from kuaisim.data.guessing.vocabulary import (
    RATINGS,
    ROLES,
    Meaning,
    behaviour_word,
    is_nameless,
    likely_meaning,
    meaning_of,
    mentioned_words,
)

_FEW_VALUES = 20
_BY_CHANCE = {"a user": 5, "an item": 10, "a user's day": 20}
"""A column is a feature of such groups, and not a response, if it varies within none of them
although chance would make it vary within more than this many."""


class _Values(NamedTuple):
    """How many of a column's rows hold each kind of value."""

    labels: int
    missing: int
    others: int
    distinct_others: int
    other_numbers: int
    lowest: float | None
    highest: float | None

    @property
    def are_labels(self) -> bool:
        return self.labels > 0 and not self.others

    @property
    def are_numbers(self) -> bool:
        return self.others > 0 and self.other_numbers == self.others

    @property
    def are_small_counts(self) -> bool:
        is_mostly_labels = self.labels > self.others and self.distinct_others <= _FEW_VALUES
        return self.are_numbers and is_mostly_labels

    @property
    def are_binary(self) -> bool:
        """Whether they are -1 and 1, or are labels apart from a few mistakes."""
        if self.are_numbers and (self.lowest, self.highest, self.distinct_others) == (-1, 1, 1):
            return True
        few = self.distinct_others <= 3 and self.others <= max(1, self.labels / 20)
        return few and self.labels > self.others


def find_behaviours(table: InputTable, draft: Draft) -> None:
    """Choose the behaviours among the columns that have no other role."""
    stated = draft.description
    values = {name: _values(table, name) for name in free_columns(table, stated)}
    asked = [name for name in values if name in (stated.primary, *stated.negative)]
    readable = {behaviour_word(name) for name in values if values[name].are_labels}
    named = list(dict.fromkeys([*asked, *_named_as_behaviours(stated, values, readable)]))
    if not asked and shapes.find_event_column(table, draft, readable):
        return
    others = {*named, *table.partitions, *ROLES["position"], *ROLES["propensity"]}
    unknown = [
        name
        for name, found in values.items()
        if name not in others
        and (found.are_binary or (found.are_small_counts and mentioned_words(name) - readable))
    ]

    conditions = {name: _condition(table, name, values[name]) for name in (*named, *unknown)}
    constant = _constant_columns(table, stated, conditions, named, draft.time)
    found = {}
    for name in named:
        if name in constant and name not in asked:
            draft.doubts.append(
                f"{name} {constant[name]}, although it is named as a behaviour. "
                "List the behaviours under `behaviours`, or say `rows: positives` for a log of "
                "positives only."
            )
        elif _is_readable(table, draft, name, values[name]) or conditions[name]:
            found[name] = conditions[name] or name
    varying = [name for name in unknown if name not in constant]
    if varying:
        draft.doubts.append(
            "These columns look like labels, but their names do not say whether they are "
            f"behaviours: {_listed(varying)}. List the behaviours under `behaviours`, and any "
            "that are signs of harm under `negative` too."
        )
    if all(_is_negative(name, stated) for name in found):
        causes = "".join(f"{name} {cause}. " for name, cause in constant.items())[:400]
        draft.doubts.append(
            f"{table.origin} has no column of zeros and ones that shows a behaviour to reward. "
            f"{causes}Derive one, as in `behaviours: {{like: rating >= 4}}`, or say "
            "`rows: positives` for a log of positives only, such as purchases."
        )
        doubtful = [name for name in named if name in constant and _varies(table, conditions[name])]
        possible = {name: conditions[name] for name in varying + doubtful}
        found = _likeliest_reward(table, values, possible, negative=found)
    if not found:
        shapes.suggest_positives(table, draft)
        return
    used = {name for text in found.values() for name in parse_condition(text).possible}
    if draft.doubts and any(values[name].missing for name in used if name in values):
        draft.state(empty_as_zero=True)

    if not draft.doubts:
        check_count(len(found))
    draft.state(behaviours=dict([*found.items()][:MAX_BEHAVIOURS]))
    draft.notes.append(
        f"The behaviours are the columns of zeros and ones: {_listed(sorted(found))}."
    )
    draft.notes += [
        f"{name} {cause}, so it is not taken as a behaviour."
        for name, cause in constant.items()
        if name not in found
    ]


def find_negatives(draft: Draft, stated: Description) -> None:
    """Mark the behaviours that are named as harm, and doubt those that only sound like it."""
    if stated.behaviours and "negative" in stated.model_fields_set:
        return
    meanings = _meanings(draft.description)
    settled = (*draft.description.negative, stated.primary)
    unsettled = [name for name in meanings if name not in settled]
    harmful = [name for name in unsettled if meanings[name] == "negative"]
    if harmful:
        draft.state(negative=[*draft.description.negative, *harmful])
        draft.notes.append(f"These are negative, and earn no reward: {', '.join(harmful)}.")
    suspects = [name for name in unsettled if name not in harmful and _sounds_negative(name)]
    if suspects and len(meanings) > len(suspects) + len(harmful):
        draft.doubts.append(
            "These behaviours would earn reward, but sound like signs of harm: "
            f"{_listed(suspects)}. List those that are under `negative`, or say `negative: []`."
        )
        draft.state(negative=[*draft.description.negative, *suspects])


def find_primary(table: InputTable, draft: Draft, stated: Description) -> None:
    """Doubt the default primary behaviour, the commonest, if the names do not support it."""
    conditions = draft.description.behaviours or {}
    meanings = _meanings(draft.description)
    positive = [name for name in conditions if name not in draft.description.negative]
    if stated.primary or len(positive) == 1:
        return
    if not positive:
        raise InputError(
            f"every behaviour is negative, so none can be the reward. Add one under `behaviours`, "
            f"as in `{{kept: not {next(iter(conditions))}}}`, or name one as `primary`."
        )
    familiar = [name for name in positive if meanings[name] == "positive"]
    if len(familiar) == len(positive) and not draft.doubts:
        return
    if draft.description.rows != "slates":
        counts = {name: table.count(_sql(table, conditions[name])) for name in positive}
        positive.sort(key=lambda name: (-counts[name], name))
    labels = [name for name in positive if meanings[name] == "label" and not stated.behaviours]
    # A behaviour that the description defines is the user's own, whatever its name.
    is_unknown = meanings[positive[0]] is None and conditions[positive[0]] == positive[0]
    if labels or (familiar and is_unknown) or _sounds_negative(positive[0]):
        draft.doubts.append(
            f"The names do not say which of {_listed(positive)} is the reward. Name that as "
            "`primary`."
        )
    if draft.doubts:
        clicks = [name for name in familiar if behaviour_word(name) == "click"]
        ranked = [*labels, *clicks, *(name for name in positive if name in familiar), *positive]
        draft.state(primary=ranked[0])


def name_the_positive(table: InputTable, draft: Draft) -> None:
    """Name the one behaviour of a log of positives. A column of that name chooses the rows."""
    stated = draft.description
    if stated.behaviours:
        return
    name = stated.primary or next(iter(stated.random_rates), "positive")
    draft.state(primary=name)
    if name == stated.primary and name in table.names:
        values = _values(table, name)
        if values.are_numbers and values.lowest is not None and values.lowest <= 0:
            _is_readable(table, draft, name, values._replace(missing=0))
            draft.state(behaviours={name: f"{name} > 0"})
        elif values.are_binary:
            draft.state(behaviours={name: name})


def _meanings(description: Description) -> dict[str, Meaning | None]:
    """Judge each behaviour by its own name, or else by that of its column."""
    return {
        name: meaning_of(name) or meaning_of(plain_name(text))
        for name, text in (description.behaviours or {}).items()
    }


def _named_as_behaviours(
    stated: Description, values: dict[str, _Values], readable: set[str | None]
) -> list[str]:
    """List the columns with a behaviour's name. `readable` are the behaviours that have labels."""
    amounts = {name for text in stated.amounts.values() for name in parse_amount(text).possible}
    has_a_reward = any(meaning_of(word or "") == "positive" for word in readable)
    named = []
    for name in filter(meaning_of, values):
        # Beside `click`, a `click_count` or a `target` of many values has another purpose.
        is_vague = meaning_of(name) == "label" and values[name].distinct_others > _FEW_VALUES
        is_spare = behaviour_word(name) in readable or (is_vague and has_a_reward)
        if values[name].are_labels or not (is_spare or name in amounts):
            named.append(name)
    return named


def _values(table: InputTable, name: str) -> _Values:
    text = table.text(name)
    other = "NOT is_label AND NOT is_missing"
    return _Values(
        *table.query(
            "SELECT coalesce(sum(n) FILTER (is_label), 0), "
            "coalesce(sum(n) FILTER (is_missing), 0), "
            f"coalesce(sum(n) FILTER ({other}), 0), count(*) FILTER ({other}), "
            f"coalesce(sum(n) FILTER ({other} AND number NOTNULL), 0), min(number), max(number) "
            f"FROM (SELECT {LABEL.of(text)} NOTNULL AS is_label, {NUMBER.of(text)} AS number, "
            f"{is_missing_value(text)} AS is_missing, count(*) AS n "
            f"FROM body GROUP BY {text}, semicolons)"
        )[0]
    )


def _condition(table: InputTable, name: str, values: _Values) -> str | None:
    """Return the likeliest condition by which a column is a behaviour, if there is one."""
    if values.are_numbers and values.lowest is not None:
        # Some logs write 1 for no and 2 for yes.
        is_coded = values.labels and values.distinct_others == 1 and not values.missing
        limit = max(values.lowest, 0) if is_coded else 0
        return f"{name} > {limit:g}"
    if values.are_binary or not values.others:
        return name
    text = table.text(name)
    spellings = f"SELECT DISTINCT lower({text}) FROM body WHERE {{}} ORDER BY 1 LIMIT 20"
    for (value,) in table.query(spellings.format("true")):
        if values.distinct_others < 10 and meaning_of(value) == "positive":
            return equals(name, value)
    missing = table.query(spellings.format(is_missing_value(text)))
    return " and ".join(f"not {equals(name, value)}" for (value,) in missing) or None


def _sql(table: InputTable, condition: str) -> str:
    return table.value(parse_condition(condition).on(table, empty_as_zero=True))


def _varies(table: InputTable, condition: str | None) -> bool:
    return condition is not None and 0 < table.count(_sql(table, condition)) < table.count()


def _is_readable(table: InputTable, draft: Draft, name: str, values: _Values) -> bool:
    """Whether every row of a behaviour's column is a label. If not, that is a doubt."""
    try:
        if values.others:
            table.check(Column(name, LABEL.or_else("false")))
        elif values.missing:
            table.check(parse_condition(name).on(table, draft.description.allows_empty))
    except InputError as error:
        hint = f" Say under `behaviours` which values count, as in `{{{name}: {name} > 0}}`."
        draft.doubts.append(f"{error}{hint if values.others else ''}")
        return False
    return True


def _constant_columns(
    table: InputTable,
    description: Description,
    conditions: dict[str, str | None],
    named: list[str],
    time: Column | None,
) -> dict[str, str]:
    """Find the columns that do not respond to what is shown, each with the evidence in words."""
    columns = description.columns
    groups = {}
    if columns.user_id:
        groups["a user"] = table.text(columns.user_id)
    groups["an item"] = table.text(columns.item_id)
    if columns.user_id and time:
        groups["a user's day"] = f"{groups['a user']}, {table.value(time)} // {DAY_MS}"
    tests = {name: _sql(table, condition) for name, condition in conditions.items() if condition}
    evidence = {
        name: {group: _constancy(table, test, key) for group, key in groups.items()}
        for name, test in tests.items()
    }
    # Beside a column that varies within a user, even a small log shows that another does not.
    some_vary = any(found.get("a user", 0) is None for found in evidence.values())
    causes = {}
    for name, found in evidence.items():
        needed = _BY_CHANCE | {"a user": 0} if some_vary and name not in named else _BY_CHANCE
        within = [group for group, chance in found.items() if (chance or 0) > needed[group]]
        ones = table.count(tests[name])
        if within:
            causes[name] = f"never varies within {within[0]}"
        elif ones == table.count():
            causes[name] = "is 1 in every row" if conditions[name] == name else "holds in every row"
        elif not ones and name not in named:
            causes[name] = "is 0 in every row"
    return causes


def _constancy(table: InputTable, test: str, key: str) -> float | None:
    """Count the groups in which a test would vary by chance. Return None if it varies in one."""
    ((varied, expected, of_both_kinds),) = table.query(
        f"WITH groups AS (SELECT count(x) AS n, count(*) FILTER (x) AS ones FROM (SELECT *, "
        f"{test} AS x FROM body) GROUP BY {key}) "
        "SELECT bool_or(ones > 0 AND ones < n), sum(1 - p ** n - (1 - p) ** n), "
        "bool_or(ones = 0) AND bool_or(ones = n) "
        "FROM groups, (SELECT sum(ones) / sum(n) AS p FROM groups) WHERE n > 1"
    )
    return None if varied else float(expected) if of_both_kinds else 0.0


def _sounds_negative(name: str) -> bool:
    return likely_meaning(name) == "negative"


def _is_negative(name: str, description: Description) -> bool:
    is_harm = name in description.negative or meaning_of(name) == "negative"
    return is_harm and name != description.primary


def _likeliest_reward(
    table: InputTable,
    values: dict[str, _Values],
    unknown: dict[str, str | None],
    negative: dict[str, str],
) -> dict[str, str]:
    """Suggest behaviours for a log in which no column is surely a positive one."""
    conditions = {name: condition for name, condition in unknown.items() if condition}
    for name, found in values.items():
        may_be_ratings = name in RATINGS or (is_nameless(name) and found.distinct_others <= 10)
        if may_be_ratings and found.are_numbers and found.lowest != found.highest:
            return {"like": f"{name} >= {_high_rating(table, name, found):g}", **negative}
    # Positive names come first, and then the later columns, since a label is usually the last.
    ranked = sorted(conditions, key=lambda name: likely_meaning(name) == "positive")[::-1]
    for name in ranked:
        if likely_meaning(name) != "negative":
            return {name: conditions[name], **negative}
    # Only signs of harm are left, so the absence of the first one is the reward.
    harms = negative | conditions
    if not harms:
        return {}
    name, condition = next(iter(harms.items()))
    return {"kept": f"not {name}" if condition == name else f"not ({condition})", **negative}


def _high_rating(table: InputTable, name: str, values: _Values) -> float:
    """Return 4 for up to five stars, and otherwise the least rating of the highest third."""
    if values.highest == 5 and (values.lowest or 0) < 4:
        return 4
    number = NUMBER.of(table.text(name))
    ((high, second),) = table.query(
        f"SELECT quantile_disc(x, 0.67), min(x) FILTER (x > {values.lowest!r}) "
        f"FROM (SELECT {number} AS x FROM body)"
    )
    return float(max(high, second))


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - MAX_BEHAVIOURS} more" if len(names) > MAX_BEHAVIOURS else ""
    return ", ".join(names[:MAX_BEHAVIOURS]) + more
