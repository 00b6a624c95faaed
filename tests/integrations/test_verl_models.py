"""The models that a verl job reads. These need no verl."""

import pytest
from omegaconf import OmegaConf

from raykeep import RaykeepError
from raykeep.integrations.base_models import require_unchanged
from raykeep.integrations.verl import base_models


def test_an_edit_of_the_base_is_noticed_by_a_resume_and_by_a_rank(tmp_path, monkeypatch):
    (weights := tmp_path / "model.safetensors").write_bytes(bytes(100))
    config = OmegaConf.create({"actor_rollout_ref": {"model": {"path": str(tmp_path)}}})
    before, variable = base_models.identify(config, has_critic=False)
    monkeypatch.setenv(*variable.popitem())
    require_unchanged()
    weights.write_bytes(bytes(99) + b"1")
    after, _ = base_models.identify(config, has_critic=False)
    differing = [key for key in after if after[key] != before[key]]
    assert differing == ["actor_rollout_ref.model.path.model_hash"]
    with pytest.raises(RaykeepError, match="has changed since the job started"):
        require_unchanged()
