"""Call the hooks of models, callbacks and data modules as their release did."""
