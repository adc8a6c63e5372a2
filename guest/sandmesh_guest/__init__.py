"""What runs inside a microVM, and the code that makes its disks."""
