"""What is taken for a secret, and what is not."""

import pytest

from raykeep import RaykeepError
from raykeep.history.settings import Settings
from raykeep.redaction.hiding import Redactor, redact, redact_quotes, stored_settings
from raykeep.redaction.recognising import secrets_in


def redactor(*sources):
    return Redactor(secret for each in sources for secret in secrets_in(each))


@pytest.mark.parametrize(
    "line",
    [
        "HF_TOKEN=s3cr3t python train.py",
        "process 7 (user a, wandb login --api-key s3cr3t)",
        '{"password": "s3cr3t", "user": "a"}',
        "Authorization: Bearer s3cr3t",
        "GET https://me:s3cr3t@example.org/model",
        "İİ ßß https://example.org/file?X-Amz-Signature=s3cr3t&x=1",
        "torchrun train.py --wandb_key s3cr3t --lr 1",
        "sh -c 'train --use_wandb 0123456789abcdefs3cr3t0123'",
        "Command '['login', '--token', 's3cr3t']' returned 1",
        "Namespace(lr=0.1, db_password='a s3cr3t')",
        '{\\"api_key\\": \\"s3cr3t\\"}',
        "+trainer.wandb_key=s3cr3t",
        "404 for url: https://hooks.slack.com/services/T01/B02/s3cr3tabc",
        "Max retries exceeded with url: /services/T01/B02/s3cr3tabc (Caused by",
        "POST https://discord.com/api/webhooks/123456/s3cr3t",
        "POST https://corp.webhook.office.com/webhookb2/s3cr3t-0000",
        "GET https://api.telegram.org/bot1234:s3cr3t/sendMessage",
        "GET https://example.org/send?key=s3cr3t",
        "raykeep guard --alert ntfys://s3cr3t train",
        "s3://KEY:with/a/s3cr3t@bucket/run",
        "401 for hf_s3cr3tabcdefghijklmnop",
        "it failed with s3cr3t-from-the-environment, and s3cr3t-from-the-config",
    ],
)
def test_secrets_are_hidden(line):
    environment = {"MY_SERVICE_KEY": "s3cr3t-from-the-environment"}
    censor = redactor(environment, {"reward.headers": {"apiKey": ["s3cr3t-from-the-config"]}})
    assert "s3cr3t" not in censor(line)


def test_what_only_looks_like_a_secret_is_shown():
    config = {"sampling.max_new_tokens": 12, "eos_token": "<|im_end|>", "tokenizer": "/models/a"}
    text = "the token was cut at <|im_end|> in /home/someone; max_new_tokens=12"
    censor = redactor(config, {"PWD": "/home/someone"})
    assert (censor(config), censor(text)) == (config, text)
    assert censor({"hub.token": "abc"}) == {"hub.token": "[hidden]"}


@pytest.mark.parametrize(
    ("name", "value", "is_secret"),
    [
        ("data.prompt_key", "prompt", False),
        ("data.reward_fn_key", "data_source", False),
        ("INPUT_KEY", "context_messages", False),
        ("data.label_key", ["reward_model.ground_truth"], False),
        ("token_aggregation", "sequence", False),
        ("image_token", "<image>", False),
        ("mask_token", "[MASK]", False),
        ("wandb_key", "3f9c0a7be41d", True),
        ("OPENAI_KEY", "aBcDeFgHiJkL", True),
        ("judge.api_key", "changeme", True),
        ("hub_token", "changeme", True),
        ("db.password", "prompt", True),
    ],
)
def test_a_columns_name_is_no_secret(name, value, is_secret):
    censor, text = redactor({name: value}), f"it failed on {value}"
    assert (censor(text) != text, censor({name: value}) != {name: value}) == (is_secret, is_secret)


@pytest.mark.parametrize(
    "text",
    [
        "KeyError: 'model.layers.10.self_attn.q_proj.weight'",
        "missing key: base_model.model.layers.0.mlp.up_proj.lora_A.default.weight",
        "/data/task-0123456789abcdef0123456789/hf_checkpoints_of_the_first_run",
        "GET http://localhost:8000/models/a@main",
        "data.prompt_key=question_v2_final --token_file /run/token --tokenizer gpt2",
        "--hf_token --verbose",
        "export --key actor.modules.0.policy_model",
        "#token: 81220 - rollout_corr/chi2_token:0.002518177032470703",
    ],
)
def test_a_diagnosis_keeps_its_evidence(text):
    assert redactor()(text) == text


def test_a_secret_is_found_as_clients_quote_it():
    hook, key = "https://chat.example.org/in/Ab3dEf6hIj9k", "a/made+up/Key/0001"
    sources = {"TEAM_WEBHOOK": hook, "AWS_SECRET_ACCESS_KEY": key}, ["--db", "pg://me:Pa55-w0rd@db"]
    text = "url: /in/Ab3dEf6hIj9k; a%2Fmade%2Bup%2FKey%2F0001; login with Pa55-w0rd failed"
    assert redactor(*sources)(text) == "url: /[hidden]; [hidden]; login with [hidden] failed"


def test_a_weak_password_spoils_no_name_that_raykeep_reads_again(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "policy")
    document = {"actor": "policy", "error": "no login with policy", "config": {"text": "policy"}}
    assert redact_quotes(document) == document | {"error": "no login with [hidden]"}
    assert stored_settings({"role": "policy"}) == {"role": "policy"}
    assert str(RaykeepError("no login with policy")) == redact("no login with policy")


def refusal(key, old, new, *, in_the_clear):
    stored = {key: old} if in_the_clear else Settings.of({key: old}, None, False).config
    try:
        Settings.of({key: new}, None, False).require_allowed("it", stored)
    except RaykeepError as error:
        return str(error)
    return None


@pytest.mark.parametrize("in_the_clear", [False, True], ids=["stored now", "by a release"])
@pytest.mark.parametrize(
    ("key", "old", "new"),
    [
        ("hf_token", "first", "other"),
        ("wandb_key", "3f9c0a7be41d", None),
        ("db.password", 123456, 654321),
        ("judge_key", "made-up-key-0001", "made-up-key-0002"),
        ("notify", *(f"https://hooks.example.org/T0/B0/Hook000{n}" for n in (1, 2))),
        ("judge.url", *(f"https://example.org/v1?api_key=s3cr3t{n}" for n in (1, 2))),
        ("mirror", "s3://KEY1:a/b1@bucket/run", "s3://bucket/run"),
        ("words", ["--api-key", "first"], ["--api-key", "other"]),
        ("judges", [{"token": "first"}], [{"token": "other"}]),
    ],
)
def test_a_rotated_key_is_no_change(key, old, new, in_the_clear):
    assert refusal(key, old, new, in_the_clear=in_the_clear) is None
    assert stored_settings({key: old}) != {key: old}


@pytest.mark.parametrize("in_the_clear", [False, True], ids=["stored now", "by a release"])
@pytest.mark.parametrize(
    ("key", "old", "new"),
    [
        ("data.label_key", "gpt4omini_2024_v1", "gpt4omini_2024_v2"),
        ("placeholder_token", "Step:", "Turn:"),
        ("loss.token_weighting", "inverse_sqrt_v2.5x", "inverse_sqrt_v2.6x"),
        ("secret_word", "apple", "lemon"),
        ("token_budget", [1, 2], [1, 3]),
        ("system", "The password: apple", "The password: lemon"),
        ("judge.url", *(f"https://example.org/v{n}?api_key=s3cr3t" for n in (1, 2))),
        ("token_file", "/data/tokens1.bin", "/data/tokens2.bin"),
    ],
)
def test_a_setting_that_only_looks_like_a_secret_is_still_compared(key, old, new, in_the_clear):
    assert f"{key} was" in refusal(key, old, new, in_the_clear=in_the_clear)
    assert refusal(key, old, old, in_the_clear=in_the_clear) is None
