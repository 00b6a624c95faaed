"""Watches a node's actors from a plain process, which outlives them and is no Ray worker."""
