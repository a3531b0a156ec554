"""Reading and writing image files with their metadata, and batch processing of directories."""
