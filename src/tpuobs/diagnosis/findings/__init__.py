"""What the doctor looks for, one file a family. Each has `find(case)`."""
