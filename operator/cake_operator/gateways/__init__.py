"""The CakeGateway controller."""
