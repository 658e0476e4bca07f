"""What `lisa train`, `lisa eval` and `lisa predict` run. The commands are the public interface."""
