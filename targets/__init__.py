"""The frozen Hugging Face model.

Everything that touches transformers' internals lives here. Private.
"""
