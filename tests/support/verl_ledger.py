"""A plug-in for verl's V1 driver: a point before each step's commit, and a ledger of prompts.

Each update adds to the file `ledger` the rows that it trains on, and each step's end those that are
still in the queue.
"""

import json
import os

import transfer_queue
from verl.trainer.ppo.v1.trainer_base import PPOTrainer
from verl.utils.tracking import Tracking

from tests.support.faults import Faults

faults = Faults(os.environ["FAULTS"])


def rows_of(keys):
    fetched = transfer_queue.kv_batch_get(keys, "train", select_fields=["index"])
    return [int(each) for each in fetched["index"]]


def update_actor(self, batch, metrics, _update=PPOTrainer._update_actor):
    place = [self.global_steps, self.local_trigger_step]
    faults.note("ledger", json.dumps(["trained", *place, rows_of(batch.keys)]))
    return _update(self, batch, metrics)


def compute_metrics(self, *args, _compute=PPOTrainer._compute_metrics, **kwargs):
    tags = transfer_queue.kv_list("train").get("train", {})
    waiting = [key for key, tag in tags.items() if tag.get("is_prompt")]
    faults.note(
        "ledger", json.dumps(["waiting", self.global_steps, 0, waiting and rows_of(waiting)])
    )
    return _compute(self, *args, **kwargs)


def log(self, data, step, _log=Tracking.log, **others):
    _log(self, data, step, **others)
    faults.trip(f"commit-{step}")


PPOTrainer._update_actor, PPOTrainer._compute_metrics = update_actor, compute_metrics
Tracking.log = log
