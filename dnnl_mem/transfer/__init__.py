"""Private: staging, the pipeline, scattered rows and files."""
