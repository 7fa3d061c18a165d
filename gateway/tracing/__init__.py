"""OpenTelemetry traces. The gateway drives every stage, so it makes all of a request's spans."""
