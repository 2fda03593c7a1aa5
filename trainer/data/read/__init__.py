"""From files and data sets to records in a known format."""
