"""Fits raykeep to other tools: verl, experiment trackers, and alerts."""

from raykeep.integrations.alerts import Alerts
from raykeep.integrations.trackers.with_mlflow import MLflow
from raykeep.integrations.trackers.with_tensorboard import TensorBoard
from raykeep.integrations.trackers.with_wandb import WandB

__all__ = ["Alerts", "MLflow", "TensorBoard", "WandB"]
