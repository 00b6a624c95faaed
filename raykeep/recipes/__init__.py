"""Training recipes, written against raykeep's public interface alone."""
