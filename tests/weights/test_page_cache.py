"""A step's weights are written once, and into page cache that older versions had."""

import torch

import raykeep
from raykeep.util import disk
from tests.support.local_job import LocalJob


class Policy(raykeep.KeptActor):
    def __init__(self):
        self.weights = torch.zeros(1 << 20)

    def train(self, count=None):
        self.weights[:count].normal_()
        return raykeep.publish({"weights": self.weights}, keep=3).name


def uncached_by_each(job, monkeypatch, counts):
    """Returns the numbers of the versions whose page cache each publishing call has freed."""
    found, uncache = [], disk.uncache

    def noting(path):
        found[-1].append(int(path.parent.name.rpartition(".")[2]))
        uncache(path)

    monkeypatch.setattr(disk, "uncache", noting)
    for count in counts:
        found.append([])
        job.call("train", count)
    return found


def test_a_version_that_stays_gives_its_page_cache_to_the_next_but_one(tmp_path, monkeypatch):
    with LocalJob(tmp_path, Policy) as job:
        assert uncached_by_each(job, monkeypatch, [None] * 3) == [[], [], [0]]


def test_the_file_that_a_chain_of_patches_shares_stays_cached(tmp_path, monkeypatch):
    with LocalJob(tmp_path, Policy) as job:
        assert uncached_by_each(job, monkeypatch, [None, 5, 5, 5]) == [[]] * 4


def test_a_checkpoint_links_the_weights_that_were_just_published(tmp_path):
    with LocalJob(tmp_path, Policy) as job:
        job.begin()
        name = job.call("train")
        assert job.actors.save(job.actors.names)
        [published] = (job.folder.versions / name).glob("*.safetensors")
        large = [
            each
            for each in job.folder.actors.rglob("*.safetensors")
            if each.parent == max(each.parent.parent.iterdir()) and each.stat().st_size > 1 << 20
        ]
        assert [each.samefile(published) for each in large] == [True]
