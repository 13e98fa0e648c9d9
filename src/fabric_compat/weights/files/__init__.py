"""Read and write folders of safetensors files, without torch."""
