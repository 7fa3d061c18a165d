"""Jobs: requests that run whether or not their caller stays, and whose results are kept."""
