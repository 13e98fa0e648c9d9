"""The keys that format 2 of a checkpoint has added to format 1."""

import re

ADDED_KEYS = re.compile(
    r"\.tree\.freezing|\.best_mode|/has_stream_moved|/streams|/position/(drawn|last_checksum|order)"
)


def list_keys_of_format_1(program, folder):
    return {key for key in program.list_stored_keys(folder) if not ADDED_KEYS.search(key)}
