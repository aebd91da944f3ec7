"""Guessing what a log's rows are: slates, events or positives, if they are not impressions."""

from collections.abc import Collection

from kuaisim.core.errors import InputError
from kuaisim.data.behaviours import MAX_BEHAVIOURS
from kuaisim.data.custom.applying import is_missing_id
from kuaisim.data.custom.conditions import equals, parse_condition
from kuaisim.data.custom.events import any_of, key_of
from kuaisim.data.custom.slates import has_labelled_items, is_list, list_of
from kuaisim.data.files.kinds import LABEL, NUMBER, is_missing_value
from kuaisim.data.files.sources import plain_name
from kuaisim.data.files.table import InputTable
from kuaisim.data.guessing.columns import free_columns
from kuaisim.data.guessing.draft import Draft
from kuaisim.data.guessing.vocabulary import (
    ORDERS,
    PRICES,
    QUANTITIES,
    impression_among,
    is_nameless,
    likely_meaning,
    meaning_of,
    mentioned_words,
    names_events,
)

_SAMPLE = "(FROM body LIMIT 1000)"
_FEW_ACTIONS = 20


def find_slates(table: InputTable, draft: Draft) -> None:
    """Find a column that lists the items shown, and those that list the responses to them."""
    stated = draft.description
    names = free_columns(table, stated)
    item = stated.columns.item_id
    if stated.rows == "slates" and item in table.names and has_labelled_items(table, item):
        draft.state(behaviours={stated.primary or "click": item})
        return
    if stated.rows is None and any(_holds_a_behaviour(table, name) for name in names):
        return
    names = [item, *names] if item in table.names else names
    lists = {name: list_of(table, name) for name in names if _is_listed(table, name)}
    for shown in lists:
        responses = [shown]
        if not has_labelled_items(table, shown):
            responses = [name for name in names if _responds_to(table, name, shown, lists)]
        if responses:
            behaviours = {name: name for name in responses}
            if len(responses) == 1 and likely_meaning(responses[0]) != "negative":
                behaviours = {stated.primary or "click": responses[0]}
            draft.state(rows="slates", behaviours=behaviours)
            draft.state_columns(item_id=shown)
            harmful = [name for name in behaviours if likely_meaning(name) == "negative"]
            if harmful and not stated.negative:
                draft.state(negative=harmful)
            draft.doubts.append(
                f"{shown} lists several items, so the rows of {table.origin} look like slates. "
                "Say `rows: slates`, and name the `behaviours`."
            )
            return
    if stated.rows == "slates":
        raise InputError("slates need `behaviours`, as in `behaviours: {click: clicked_ids}`.")


def find_event_column(table: InputTable, draft: Draft, readable: Collection[str | None]) -> bool:
    """Suggest behaviours from a column of events, and return whether there is such a column.

    `readable` are the behaviours that have a 0/1 column. Such columns are preferred to events.
    """
    description = draft.description
    if any(meaning_of(word or "") == "label" for word in readable):
        return False
    has_item = f"NOT {is_missing_id(table, description.columns.item_id)}"
    for name in free_columns(table, description):
        if not (names_events(name) or is_nameless(name)):
            continue
        events = [event for event in _events(table, name, has_item) if plain_name(event)]
        shown = impression_among(events)
        meanings = {event: likely_meaning(event) for event in events if event != shown}
        positive = [event for event in meanings if meanings[event] == "positive"]
        has_a_column = any(mentioned_words(event) & {*readable} for event in positive)
        if not positive or len(positive) == len(events) or has_a_column:
            continue
        known = [event for event in meanings if meanings[event]][:MAX_BEHAVIOURS]
        draft.state(behaviours={plain_name(event): equals(name, event) for event in known})
        harmful = [plain_name(event) for event in known if meanings[event] == "negative"]
        draft.state(primary=plain_name(positive[0]))
        if harmful:
            draft.state(negative=harmful)
        if shown and description.rows != "impressions" and not description.shown:
            draft.state(rows="events", shown=equals(name, shown))
        draft.doubts.append(
            f"the rows of {table.origin} are events, whose kind is in {name}: "
            f"{', '.join(events[:10])[:200]}. Name the `behaviours` among them."
        )
        return True
    return False


def suggest_positives(table: InputTable, draft: Draft) -> None:
    """Describe a log that has no responses as one of positives. It may be one of orders."""
    stated = draft.description
    if stated.rows:
        return
    if not stated.columns.user_id:
        if "session_id" not in free_columns(table, stated):
            return
        draft.state_columns(user_id="session_id")
    draft.state(rows="positives")
    if any(name in table.names for name in ORDERS):
        draft.state(primary=stated.primary or "purchase")
    quantity = next((name for name in QUANTITIES if name in table.names), None)
    price = next((name for name in PRICES if name in table.names), None)
    factors = [name for name in (quantity, price) if name]
    # Rows whose quantity or price is 0 or less are refunds and corrections, not purchases.
    void = [name for name in factors if table.count(f"{NUMBER.of(table.text(name))} <= 0")]
    if void and not stated.filter:
        draft.state(filter=" and ".join(f"{name} > 0" for name in void))
    if price and not stated.amounts:
        draft.state(amounts={"revenue": " * ".join(factors)})


def find_events(table: InputTable, draft: Draft) -> None:
    """Decide whether the rows are events, and if so which of them are the impressions."""
    description = draft.description
    if description.rows not in (None, "events") or description.shown:
        return
    texts = (description.behaviours or {}).values()
    conditions = [parse_condition(text).on(table, description.allows_empty) for text in texts]
    # The column of events is the one whose text every behaviour tests, as in `event == click`.
    compared = [
        {column.name for column in condition.columns if column.kind.reads == "text"}
        for condition in conditions
    ]
    column = min(set.intersection(*compared), default=None)
    acts = any_of(table, conditions)
    others = _events(table, column, f"NOT {acts}") if column else []
    if description.rows is None:
        if not _follow_impressions(table, draft, acts, column, impression_among(others)):
            return
        cause = "most rows with a behaviour follow another row of the same user and item"
        if not (column and (draft.time or description.file_order)):
            draft.notes.append(
                f"The rows may be events, because {cause}. If they are, say `rows: events`, or "
                "each action is counted as another impression."
            )
            return
        draft.state(rows="events")
        draft.notes.append(
            f"The rows are read as events, because {cause}. If each row is a separate showing, say "
            "`rows: impressions`."
        )
    if column is None:
        draft.notes.append("The impressions are the events that have no behaviour.")
        return
    shown = others[0] if len(others) == 1 else impression_among(others)
    if shown is None:
        draft.doubts.append(
            f"{table.origin} does not say which events are impressions. Those that are no "
            f"behaviour are: {', '.join(others[:10])[:200] or 'none'}. Say `rows: events` and "
            f"`shown: {column} == ...`, or `rows: positives` if impressions were not logged."
        )
    if others:
        draft.state(shown=equals(column, others[0] if shown is None else shown))
        draft.notes.append(f"The impressions are the events whose {column} is {shown}.")


def _follow_impressions(
    table: InputTable, draft: Draft, acts: str, column: str | None, impression: str | None
) -> bool:
    """Whether most rows with a behaviour follow one without, of the same user and item.

    `acts` is SQL for a row with a behaviour. `column` is the column of events and `impression` is
    the event that is named as one, where the log has them. With those, less evidence is enough.
    """
    description, time = draft.description, draft.time
    columns = description.columns
    user = columns.user_id or columns.session_id or columns.request_id
    if not (user and (time or impression)):
        return False
    if time:
        order = table.value(time)
    elif description.file_order:
        order = "rowid"
    else:
        order = "0"
    window = "'inf'::DOUBLE" if impression else description.window_minutes * 60_000
    pair = key_of(table.text(user), table.text(columns.item_id))
    some_users = f"hash({table.text(user)}) % {1 + table.count() // 200_000} = 0"
    rows, actions, after_rows, after_actions = table.query(
        "SELECT count(*) FILTER (NOT acts), count(*) FILTER (acts), "
        "count(*) FILTER (follows AND NOT acts), count(*) FILTER (follows AND acts) FROM ("
        "SELECT acts, t - max(t) FILTER (NOT acts) OVER (PARTITION BY k ORDER BY t, acts ROWS "
        f"BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) <= {window} AS follows "
        f"FROM (SELECT {pair} AS k, {order} AS t, {acts} AS acts FROM body WHERE {some_users}))"
    )[0]
    if not rows or actions < (1 if column else _FEW_ACTIONS):
        return False
    # Where items are often shown again, most actions follow a row by chance.
    needed = after_rows / rows + 0.4
    if impression:
        needed = min(needed, 0.9)
    return bool(after_actions / actions >= max(0.5, needed))


def _events(table: InputTable, name: str, where: str) -> list[str]:
    """List the kinds of event in some rows, with the commonest first."""
    found = table.query(
        f"SELECT lower({table.text(name)}) FROM body WHERE {where} GROUP BY 1 "
        "ORDER BY count(*) DESC, 1 LIMIT 100"
    )
    return [event for (event,) in found]


def _holds_a_behaviour(table: InputTable, name: str) -> bool:
    text = table.text(name)
    other = f"{LABEL.of(text)} ISNULL AND NOT {is_missing_value(text)}"
    return bool(meaning_of(name)) and not table.query(f"FROM {_SAMPLE} WHERE {other} LIMIT 1")


def _is_listed(table: InputTable, name: str) -> bool:
    several = rf"regexp_full_match({table.text(name)}, '[\w-]+([ ,|;]+[\w-]+)+')"
    return is_list(table, name) or bool(table.query(f"FROM {_SAMPLE} WHERE {several} LIMIT 1"))


def _responds_to(table: InputTable, name: str, shown: str, lists: dict[str, str]) -> bool:
    """Whether a column lists some of the items shown, or a label for each of them."""
    values = lists.get(name) or f"list_filter([{table.text(name)}], lambda x: x <> '')"
    ((is_part, is_aligned),) = table.query(
        "SELECT avg(list_has_all(a, b)::INT) FILTER (len(b) > 0) > 0.9 AND sum(len(b)) < "
        "sum(len(a)), max(len(a)) > 1 AND bool_and(len(a) = len(b) AND "
        "list_has_all(['0', '1', 'true', 'false', 'True', 'False'], b)) "
        f"FROM (SELECT {lists[shown]} AS a, {values} AS b FROM {_SAMPLE})"
    )
    return name != shown and bool(is_part or is_aligned)
