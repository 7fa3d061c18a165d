"""The service: admission, routing and metrics, with its transports on top. No Ray and no torch."""
