"""vLLM as the teacher: it runs the target, and hands its hidden states over as files."""
