"""The client APIs. Each translates its requests to `protocol`'s bodies, and writes a reply in its own shapes."""
