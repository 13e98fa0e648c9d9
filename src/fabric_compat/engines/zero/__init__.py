"""DeepSpeed. Its private names are used in this package only, and pinned by training against plain torch."""
