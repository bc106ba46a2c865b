"""Images in prompts: from a file or a URL to the embeddings that a back end reads."""
