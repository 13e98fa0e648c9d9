"""Load weights into a torch model, and export them from one."""
