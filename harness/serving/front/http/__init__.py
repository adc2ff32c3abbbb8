"""The HTTP protocols. Each is a thin adapter on `harness.serving.front.request.Request`."""
