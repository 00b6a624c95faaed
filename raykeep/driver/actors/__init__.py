"""Creates, finds, messages and kills a run's actors."""
