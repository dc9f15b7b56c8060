"""The plugin contract, as scripts/generate-proto writes it."""
