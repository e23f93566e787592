"""From a chat to the text of its prompt: chat templates, and histories that they accept."""
