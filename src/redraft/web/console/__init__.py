"""The pages and forms that operators and reviewers use."""
