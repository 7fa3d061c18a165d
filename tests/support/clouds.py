"""Made-up cloud credentials, with which obstore looks for no others."""

CLOUD_PREFIXES = ("AWS_", "GOOGLE_", "AZURE_", "GCE_", "SERVICE_ACCOUNT", "IDENTITY_")
SECRET = "bWFkZS11cC1zZWNyZXQ="


def variables_for(endpoint):
    """Return the variables that send all three clouds' requests to `endpoint`."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": "made-up-key",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "GOOGLE_BASE_URL": endpoint,
        "GOOGLE_BEARER_TOKEN": SECRET,
        "AZURE_STORAGE_ENDPOINT": endpoint,
        "AZURE_STORAGE_ACCOUNT_NAME": "madeup",
        "AZURE_STORAGE_ACCOUNT_KEY": SECRET,
    }
