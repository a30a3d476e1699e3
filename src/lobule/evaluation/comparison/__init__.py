"""`lobule compare`: training and scoring several arms under the same conditions."""
