"""Full-size models on an accelerator: measured on a GPU, or estimated for an H100 without one."""
