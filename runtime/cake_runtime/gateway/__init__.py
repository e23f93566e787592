"""The gateway: one endpoint for several models, whose requests outlive their masters."""
