"""Reading and writing files, on the disk, on web servers and on Hugging Face."""
