"""Analysis of one study, from its images to findings."""
