"""The local page on which a cohort is reviewed and corrected."""
