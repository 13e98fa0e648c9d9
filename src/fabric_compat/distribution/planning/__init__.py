"""Decide how each weight is sharded. Planning needs no process group and never imports DTensor."""
