"""What a draft must satisfy: checks, guards, schemas and the judge."""
