"""What the client and the worker share: sockets, and how values cross them."""
