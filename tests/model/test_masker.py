import json
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpuobs.model.masker import Masker
from tpuobs.model.records import CUT


def taught(data):
    masker = Masker()
    masker.learn(data)
    return masker


def test_secrets_are_masked_and_ordinary_settings_are_not():
    secret = ["HF_TOKEN", "wandb_api_key", "apiKey", "db.password", "client_secret", "token"]
    secret += ["hf_access_token", "AWS_SECRET_ACCESS_KEY", "credentials", "Authorization"]
    secret += ["secrets", "passwords", "api_keys", "secretkey", "accesstoken", "authtoken"]
    secret += ["gemini_key", "anthropic_key", "db_pass", "credentials_json", "slack_webhook_url"]
    secret += ["gcs_hmac_key"]
    ordinary = ["max_tokens", "tokenizer_path", "eos_token", "pad_token_id", "tokens_per_step"]
    ordinary += ["rng_key", "key", "author", "num_key_value_heads", "bytes_per_token"]
    ordinary += ["forward_pass", "rng_keys", "key_value", "credentials_path", "monkey"]
    config = dict.fromkeys(secret + ordinary, "hunter2") | {"use_auth_token": True}
    config["urls"] = ["postgres://me:hunter2@db/x", "https://h/x?X-Goog-Signature=hunter2&a=1"]
    config["argv"] = ["--token", "hunter2", "--env=API_KEY=hunter2", "--steps", "5"]
    masked = Masker().mask(config)
    assert [name for name in masked if "hunter2" in str(masked[name])] == ordinary
    assert masked["urls"] == ["postgres://me:***@db/x", "https://h/x?X-Goog-Signature=***&a=1"]
    assert masked["use_auth_token"] is True


@pytest.mark.parametrize(
    "value",
    [
        "t.py --api-key hunter2 --n 3",
        "Error: api_key = 'hunter2'",
        "https://h/x?key=hunter2",
        "postgres://u:pa/hunter2@h",
        "github_pat_11ABCDEFG0123456789_hunter2",
        "Authorization: Token hunter2",
        ["--password", "hunter2", "--n", 3],
        [("API_KEY", "hunter2")],
        {"name": "API_KEY", "value": "hunter2"},
        {"wandb": {"key": "hunter2"}},
        {"logging": {"wandb_config": {"key": "hunter2"}}},
        {"https://u:hunter2@h": 1},
        "Command '['login', '--token', 'hunter2']' returned 1",
        "{'x-api-key': b'hunter2'}",
        "{'api_keys': ['a', 'hunter2']}",
        r"""{"password": "a\"hunter2"}""",
        json.dumps({"body": json.dumps({"api_key": "a hunter2"})}),
        json.dumps(json.dumps(json.dumps({"api_key": "hunter2"}))),
    ],
)
def test_secrets_are_masked_within_text_and_lists(value):
    assert "hunter2" not in str(Masker().mask(value))


def test_token_ids_and_ordinary_text_are_not_masked():
    config = {
        "route_token": 50256,
        "think_token": "<think>",
        "command": "t.py route_token=50256 --max-tokens 8 --use-auth --lr 3 key=value",
        "argv": ["--route_token", 50256, "--route_token=50256"],
        "urls": ["https://host:8080/a@b", "gs://b/x@1"],
        "env": {"name": "SEED", "value": "7"},
        "printed": "['t.py', '--use-auth', '--lr', '3'] ['password', 'username']",
        "hf_dataset": {"key": "text"},
        "rng": {"key": "threefry"},
        "aws": [{"key": "team", "value": "ml"}],
    }
    assert Masker().mask(config) == config


@pytest.mark.parametrize(
    "source",
    [
        {"wandb": {"key": "hunter2"}},
        {"hf_token": ["hunter2"]},
        {"api_keys": {"judge": "hunter2"}},
        {"credentials": {"user": "me", "password": "hunter2"}},
        {"DATABASE_URL": "postgres://me:hunter2@db/x"},
        {"OTEL_EXPORTER_OTLP_HEADERS": "authorization=Bearer hunter2,team=ml"},
        {"extra": "--lr 3 --hf_token 'hunter2'"},
        ["train.py", "--wandb-key", "hunter2"],
        ["train.py", "+db.password=hunter2"],
    ],
)
def test_a_recognised_value_is_masked_where_nothing_names_it(source):
    assert taught(source).text("login as me with hunter2 failed") == "login as me with *** failed"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("PWD", "/home/Me2/projects/tpu/llama/experiments/big"),
        ("GOOGLE_APPLICATION_CREDENTIALS", "/etc/keys/sa-2.json"),
        ("POSTGRES_PASSWORD", "postgres"),
        ("password", "loss"),
        ("password", "100000"),
        ("auth", "service_account"),
        ("think_token", "thinking"),
        ("secret_name", "llama-v2-70b"),
        ("api_key", "$LLAMA_KEY"),
        ("credentials", {"project": "llama-v2-70b"}),
    ],
)
def test_an_ordinary_value_under_a_secrets_name_is_not_masked_elsewhere(name, value):
    text = f"read {value} at step 1000000"
    assert taught({name: value}).text(text) == text


secrets = st.text(st.characters(exclude_characters="*", codec="utf-8"), max_size=20).map(
    lambda middle: f"x9Q{middle}7zK"
)


@given(secrets, st.sampled_from([str, repr, json.dumps, lambda text: quote(text, safe="")]))
def test_any_password_is_masked_in_any_usual_spelling(secret, spell):
    masked = taught({"password": secret}).text(f"refused {spell(secret)} at step 3")
    assert masked.translate({ord('"'): None, ord("'"): None}) == "refused *** at step 3"


def test_a_secret_that_was_cut_short_is_still_masked():
    masker = taught({"token": "abc123def456ghi"})
    assert masker.text(f"sent abc123def{CUT}") == f"sent ***{CUT}"


pieces = ["token", "--password", "=", ": ", " ", ", ", "'", '"', "\\", "b", "://", "@", "[", "x1"]


@given(st.lists(st.sampled_from(pieces), max_size=30).map("".join))
def test_masking_any_text_only_replaces_parts_of_it(text):
    at = 0
    for kept in taught(text).text(text).split("***"):
        assert kept in text[at:]
        at = text.index(kept, at) + len(kept)


def test_keys_that_differ_only_in_a_secret_are_both_kept():
    masked = Masker().mask({"https://u:one@h": 1, "https://u:two@h": 2})
    assert sorted(masked.values()) == [1, 2]
