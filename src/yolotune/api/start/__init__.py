"""Setup that the commands share: reading the job, downloading what it lacks, and preparing its trials."""
