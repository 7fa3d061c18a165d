"""The service over HTTP: OpenAI's images and videos API, jobs, and a page to try the model."""
