import pytest
from hypothesis import given
from hypothesis import strategies as st

import kuaisim
from kuaisim.core.credentials import uri_with_credentials, without_credentials
from kuaisim.core.errors import Fault, first_line


@pytest.mark.parametrize(
    ("given_uri", "shown"),
    [
        ("s3://key:hush@lab/a?region=x", "s3://lab/a?region=x"),
        ("s3://key:12/hush+h@lab/a", "s3://lab/a"),
        ("s3:/key:hush@lab", "s3:/lab"),
        ("https://me@uni.edu:hu sh@host:5000/", "https://host:5000/"),
        ("https://hush@host", "https://host"),
        ("postgresql+psycopg://me:hu@sh@db/mlflow", "postgresql+psycopg://db/mlflow"),
        ("postgresql://db/m?user=me&password=hush", "postgresql://db/m?user=me"),
        ("abfs://box@me.dfs.example/a?sig=hush&sp=r", "abfs://box@me.dfs.example/a?sp=r"),
        ("s3://lab/a?X-Amz-Security-Token=hush&secret_key=hush", "s3://lab/a"),
        ("postgresql://me:2024.Summer@db/m", "postgresql://db/m"),
        ("s3://lab/a?AWSAccessKeyId=hush&api_key=hush&key=hush", "s3://lab/a"),
        ("s3://lab/a?endpoint_override=me:hush@host", "s3://lab/a"),
    ],
)
def test_credentials_are_found_and_removed(given_uri, shown):
    assert without_credentials({given_uri: [given_uri, 1]}) == {shown: [shown, 1]}
    assert uri_with_credentials({"a": [1, {given_uri: None}]}) == given_uri


@pytest.mark.parametrize(
    "text",
    [
        "gs://anonymous@lab/a?scheme=http&endpoint_override=127.0.0.1:9",
        "hdfs://me@node:8020/runs/ndcg@10",
        "http://127.0.0.1:5000/#/experiments/1/runs?a=b",
        "http://[::1]:5000/me@lab",
        "s3://lab/12:00/ndcg@10",
        "sqlite:///a:b@c.db",
        "abfs://box@me.dfs.example/a?credential_kind=default",
        "databricks://profile:prefix",
        "rankers:top@10",
        "postgresql://me@db/m?sslkey=/home/me/client.key&productkey=12",
        "cannot reach http://host:5000. Write to me@lab",
    ],
)
def test_other_texts_are_left_alone(text):
    assert (without_credentials(text), uri_with_credentials(text)) == (text, None)


@given(st.text("XY1/+=@:%#?&\"'", max_size=12), st.sampled_from(["s3", "https", "mysql"]))
def test_no_error_shows_any_part_of_a_password(rest, scheme):
    text = f"{'.' * 170} cannot reach {scheme}://me:X{rest}Y@host/a today"
    fault = Fault.of(ValueError(text))
    shown = str(kuaisim.InputError(text)), first_line(OSError(text)), fault.summary, fault.traceback
    for message in shown:
        assert f"{scheme}://host/a" in message
        assert not {"X", "Y"} & set(message)
