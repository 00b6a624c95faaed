"""Models by their hub name, from an empty cache and a mirror that lists nothing."""

import json
import re
import shutil

import pytest
from transformers import AutoModelForCausalLM

from raykeep import checkpoint
from tests.support.hub import mirror, outage
from tests.support.runs import run_python

pytestmark = pytest.mark.fit

# One process for all, as it takes seconds to import transformers. The hub's settings are read then.
SCRIPT = """
import json, sys
from raykeep import RaykeepError
from raykeep.cli.main import main
from raykeep.recipes.models.pretrained import Pretrained

def loaded(name):
    try:
        found = Pretrained.find(name)
        weights = sum(each.sum().item() for each in found.model().parameters())
        tokenizer = found.tokenizer()
        return weights, tokenizer("What is 2").input_ids, found.stop_tokens(tokenizer)
    except RaykeepError as error:
        return str(error)

codes = [main(["export", "saved", f"{n}-out", "--base", f"owner/{n}"]) for n in sys.argv[1].split()]
print(json.dumps({"codes": codes} | {name: loaded(name) for name in sys.argv[2:]}))
"""


def change(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.fixture
def repositories(tiny_model, tmp_path):
    def copy(name, *without):
        ignore = shutil.ignore_patterns(*without)
        return shutil.copytree(tiny_model, tmp_path / "hub/owner" / name, ignore=ignore)

    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    checkpoint.save(model.state_dict(), tmp_path / "saved")
    (copy("whole") / "pytorch_model.bin").write_text("never needed")
    for name in ("sharded", "torn"):
        model.save_pretrained(copy(name, "*.safetensors"), max_shard_size="40KB")
    change(tmp_path / "hub/owner/sharded/generation_config.json", eos_token_id=[0, 5])
    max((tmp_path / "hub/owner/torn").glob("*.safetensors")).unlink()
    copy("weightless", "*.safetensors")
    copy("stale")
    copy("moving")

    own = copy("own-code")
    change(own / "config.json", auto_map={"AutoModel": "modeling.Own", "AutoConfig": "a/b--c.D"})
    change(own / "tokenizer_config.json", auto_map={"AutoTokenizer": ["words.Own", None]})
    (own / "modeling.py").write_text("from .layers import Block\nraise SystemExit('it was run')")
    (own / "layers.py").write_text("from .modeling import Own")
    (own / "words.py").write_text("FILES = {'vocab_file': 'own.tiktoken'}")
    (own / "own.tiktoken").write_text("YQ== 0")
    return tmp_path / "hub"


def ask(folder, address, offline, *arguments):
    env = {"HF_ENDPOINT": address, "HF_HUB_OFFLINE": offline}
    env |= {"HF_HOME": str(folder / "cache"), "HF_HUB_CACHE": str(folder / "cache/hub")}
    job = run_python(folder, "-c", SCRIPT, *arguments, env=env, cwd=folder)
    return json.loads(job.stdout.splitlines()[-1]), job.stderr


@pytest.mark.long
def test_a_model_and_an_exports_base_come_file_by_file(repositories, tiny_model, tmp_path):
    names = [f"owner/{n}" for n in ("whole", "sharded", "stale", "torn", "weightless", "absent")]
    bases = "weightless own-code stale absent moving"
    with mirror(repositories, stale="owner/stale", moving="owner/moving") as (address, sent):
        found, said = ask(tmp_path, address, "0", bases, tiny_model, *names)
    local = found[str(tiny_model)]
    assert (found["owner/whole"], found["owner/sharded"]) == (local, [*local[:2], [0, 5]])
    assert found["owner/stale"] == local
    assert "pytorch_model.bin" not in sent
    assert "owner/torn does not appear to have a file named model-0" in found["owner/torn"]
    assert found["owner/weightless"] == "model: owner/weightless has no *.safetensors"
    assert "owner/absent is not a folder, and the Hugging Face hub did not" in found["owner/absent"]

    assert found["codes"] == [0, 0, 0, 1, 1]
    assert "--base owner/absent is not a folder" in said
    assert re.search("--base owner/moving .* changed during the download; try again", said)
    for name in ("weightless", "own-code", "stale"):
        described = {path.name for path in (repositories / "owner" / name).iterdir()}
        assert described <= {path.name for path in (tmp_path / f"{name}-out").iterdir()}

    with outage() as (address, asked):
        again, _ = ask(tmp_path, address, "0", "sharded", *names[:3], "owner/own-code")
        offline, _ = ask(tmp_path, address, "1", "", *names[:3])
    for name in names[:3]:
        assert again[name] == offline[name] == found[name]
    assert (again["codes"], asked) == ([0], ["config.json"] * 5)  # one for each model
    assert again["owner/own-code"].endswith("cannot be reached, and the cache lacks the weights")
