"""The file readers that data sets share."""
