"""The commands' common start: reading the job, fetching what it lacks, and setting up its trials."""
