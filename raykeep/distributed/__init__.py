"""Lets a group's ranks rendezvous, agree, and handle an error on one of them."""
