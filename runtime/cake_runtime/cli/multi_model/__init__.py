"""`cake serve A B`: a gateway, whose models are loaded on demand by child processes."""
