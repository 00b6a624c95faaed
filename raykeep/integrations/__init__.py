"""Keeps trainers that were not written for raykeep, through its public interface alone."""
