"""From a record to token ids and labels, through the chat template."""
