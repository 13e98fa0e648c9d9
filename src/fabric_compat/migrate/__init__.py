"""Finding legacy uses in source code and rewriting them. It never imports or runs that code, nor torch."""

__all__: list[str] = []
