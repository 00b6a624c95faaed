"""Holds the training recipes, which are written against raykeep's public interface."""
