"""Turns the images of a chat into placeholders in its prompt, and inputs for the vision tower."""
