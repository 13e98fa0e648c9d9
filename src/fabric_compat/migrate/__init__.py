"""Find legacy uses in source code and rewrite them. Neither that code nor torch is ever imported."""

__all__: list[str] = []
