"""The protocol in which a gateway asks a master for replies that it can resume elsewhere."""
