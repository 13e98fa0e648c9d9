"""Run a sharding plan with torch's DTensor and FSDP2."""
