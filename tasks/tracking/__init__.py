"""MLflow: runs, registered models and the web interface."""
