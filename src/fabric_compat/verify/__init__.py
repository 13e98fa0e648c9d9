"""Running an old program beside its migration, and comparing them step by step."""

__all__: list[str] = []
