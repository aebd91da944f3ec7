"""The usual names of a log's columns and events, and what they mean."""

import re
from collections.abc import Sequence
from typing import Literal

Meaning = Literal["positive", "negative", "label"]
"""A `label` is a response of an unstated kind, as in a column that is named `target`."""

_BEHAVIOURS: dict[Meaning, str] = {
    "positive": "click clk clickthrough tap select like love upvote thumbsup starred favourite "
    "favorite fav save bookmark wishlist cart addtocart addedtocart checkout ordered purchase buy "
    "bought transaction booking booked convert conversion install download play watch listen "
    "read longview finish complete completion follow share forward retweet repost comment "
    "reply replied",
    "negative": "skip dislike unlike hate downvote thumbsdown notinterested hide dismiss report "
    "complain complaint mute unfollow unsubscribe uninstall bounce abandon refund cancel churn",
    "label": "label target y response reward outcome feedback relevant relevance positive",
}
_MEANINGS = {word: meaning for meaning, words in _BEHAVIOURS.items() for word in words.split()}
_FORMS = {
    word + ending: word
    for word in _MEANINGS
    for ending in ("", "s", "es", "d", "ed", f"{word[-1]}ed")
    if len(word) > 1 or not ending
}
"""Maps the forms of each word, such as `clicks` and `skipped`, to the word."""
_BEHAVIOUR_NAME = re.compile(
    f"(?:is|has|was|did|n|num|total)?({'|'.join(_FORMS)})(?:flag|label|count|cnt|num|at)?"
)
_NEGATIONS = {
    *("no", "not", "non", "never", "un", "undo", "remove", "removed"),
    *("negative", "bad", "poor", "low"),
}
_IMPRESSIONS = (
    *("impression", "impressions", "impress", "imp", "shown", "show", "exposure", "expose"),
    *("display", "displayed", "served", "seen", "view", "viewed", "pageview", "pv"),
)
"""The words for the event of being shown, with the most certain first."""
_EVENT_COLUMNS = {"event", "action", "behaviour", "behavior", "interaction", "activity"}

_USERS = "user customer visitor member account client reader listener reviewer"
_ITEMS = "item product sku article video movie track song artist book content news post ad"
ROLES = {
    "user_id": [*(f"{word}_id" for word in _USERS.split()), *_USERS.split(), "uid"],
    "item_id": [*(f"{word}_id" for word in _ITEMS.split()), *_ITEMS.split(), "stock_code", "iid"],
    "timestamp": [
        *("timestamp", "event_time", "impression_time", "invoice_date", "datetime", "time"),
        *("ts", "date", "day"),
    ],
    "session_id": ["session_id"],
    "position": ["position"],
    "propensity": ["propensity", "propensity_score", "pscore"],
}
"""The names that each of a description's `columns` may have, with the most certain first."""
ID_ENDINGS = ("ref", "reference", "key", "code", "no", "number", "uuid", "guid", "hash")
"""The words that can stand for `id`, as in `customer_ref`."""
TIME_ENDINGS = ("timestamp", "datetime", "date", "at")
"""The last words of longer names for a column of times, as in `created_at`."""
RATINGS = ("rating", "ratings", "stars", "score", "watch_ratio")
QUANTITIES = ("quantity", "qty")
PRICES = ("unit_price", "price")
_TITLED = [word for word in _ITEMS.split() if word != "artist"]  # An artist does not name a song.
TITLES = (
    *("title", *(f"{word}_title" for word in _TITLED)),
    *("name", *(f"{word}_name" for word in _TITLED)),
    *("headline", "description"),
)
"""The names that the column of the items' titles may have, with the most certain first."""
ORDERS = ("invoice_no", "order_id", *QUANTITIES, *PRICES)
"""The columns which suggest that a log is one of purchases."""
SPELLINGS = (*(name for names in ROLES.values() for name in names), *ORDERS)
"""A header's `CustomerID` is read as the `customer_id` among these."""
PLACEHOLDER = (
    r"-1|[-0]+|9{4,}|2147483647|4294967295|d41d8cd9\w{24}|e3b0c442\w{56}|"
    r"\?|unknown|anonymous|anon|guest|default|missing|other|"
    r"null|none|nan|na|n/a|nil|undefined|<na>|#n/a|\\n|\(null\)|\(not set\)"
)
"""Matches, in lower case, the ids that systems write where they have no id. Those in hex are the
MD5 and the SHA-256 of an empty text."""


def behaviour_word(name: str) -> str | None:
    """Return the behaviour that a whole name stands for, as `is_clicked` does for `click`.

    A name that says more, such as `clicked_before` or `no_click`, stands for none.
    """
    found = _BEHAVIOUR_NAME.fullmatch("".join(_words(name)))
    return _FORMS[found[1]] if found else None


def mentioned_words(name: str) -> set[str]:
    """Return the behaviours that are part of a name, as `click` is of `item_clicks`."""
    return {word for word in map(behaviour_word, [name, *_words(name)]) if word}


def meaning_of(name: str) -> Meaning | None:
    return _MEANINGS.get(behaviour_word(name) or "")


def likely_meaning(name: str) -> Meaning | None:
    """Judge a name such as `item_click` by its words. That is enough only for a suggestion."""
    if meaning_of(name):
        return meaning_of(name)
    meanings = {meaning_of(word) for word in _words(name)}
    if "negative" in meanings or _NEGATIONS & {*_words(name)}:
        return "negative"
    return "positive" if "positive" in meanings else None


def impression_among(events: Sequence[str]) -> str | None:
    """Return the event, such as `view_item`, whose name most surely means an impression."""
    named = (event for word in _IMPRESSIONS for event in events if word in _words(event))
    return next(named, None)


def is_nameless(column: str) -> bool:
    """Whether a column has only the name that it was given for lack of a header."""
    return bool(re.fullmatch(r"column_\d+", column))


def names_events(column: str) -> bool:
    """Whether a column's name, such as `event_type`, says that it holds the kinds of event."""
    return (
        bool(_EVENT_COLUMNS & {*_words(column)}) or column.startswith("event") or column == "type"
    )


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name)
