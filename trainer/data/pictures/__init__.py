"""Pictures: their files, the model's processor, and finding their bytes again."""
